// npm run simulate
import { availableParallelism } from 'node:os';
import { InvalidArgumentError, program } from 'commander';
import { search } from './search.js';
import { simulate } from './simulate.js';

const { seed, mostFailures, ...range } = program
  .name('npm run simulate --')
  .description('Runs lockers under faults in simulated time, and checks every guarantee.')
  .option('--seed <number>', 'run this seed alone, and print its trace', wholeNumber)
  .option('--from <number>', 'the first seed of a range', wholeNumber, 1)
  .option('--count <number>', 'how many seeds to run', wholeNumber, 1000)
  .option('--threads <number>', 'how many to run at once', wholeNumber, availableParallelism())
  .option('--most-failures <number>', 'stop after so many seeds have failed', wholeNumber, 20)
  .parse()
  .opts<{ seed?: number; from: number; count: number; threads: number; mostFailures: number }>();

const failures = seed === undefined ? await runRange() : await trace(seed);
process.exitCode = failures > 0 ? 1 : 0;

async function trace(seed: number): Promise<number> {
  const history = await simulate(seed, true);
  const { actors: _actors, faults: _faults, job: _job, ...setting } = history.plan;
  console.log([JSON.stringify(setting), ...history.trace(), ...history.violations].join('\n'));
  return history.violations.length;
}

async function runRange(): Promise<number> {
  const totals: Record<string, number> = { seeds: 0, failures: 0 };
  await search({
    ...range,
    report({ seed, violation, counts }) {
      if (violation) console.log(`seed ${seed}: ${violation}`);
      const added = { seeds: 1, failures: violation ? 1 : 0, ...counts };
      for (const [name, count] of Object.entries(added)) totals[name] = (totals[name] ?? 0) + count;
      return totals.failures < mostFailures;
    },
  });
  const { user, system } = process.cpuUsage();
  const figures = Object.entries(totals).map(([name, total]) => `${total} ${name}`);
  const times = `${process.uptime().toFixed(0)} s, and ${((user + system) / 1e6).toFixed(0)} s of processor time`;
  console.log(`${figures.join(', ')}; ${times}`);
  return totals.failures;
}

function wholeNumber(text: string): number {
  if (/^[1-9]\d*$/.test(text)) return Number(text);
  throw new InvalidArgumentError('Give a whole number above 0.');
}
