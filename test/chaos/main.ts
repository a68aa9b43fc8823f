// npm run chaos: the report goes to standard output, and each round to standard error.
import { InvalidArgumentError, Option, program } from 'commander';
import { max, median, sum } from 'simple-statistics';
import { messageOf } from '../../lib/base/text.js';
import { DEFECTS } from './defects.js';
import { clock, type Round } from './history.js';
import { TTL } from './keys.js';
import { type ChaosOptions, runChaos, TARGETS } from './run.js';

const SHOWN_VIOLATIONS = 20;

const options = program
  .name('npm run chaos --')
  .description('Runs workers under faults on servers that it starts, and checks their history.')
  .addOption(
    new Option('--store <name>', 'the topology').choices(Object.keys(TARGETS)).default('redis'),
  )
  .option('--seed <number>', 'decides the faults and the calls', atLeast(0), 1)
  .option('--seconds <number>', 'how long to go on starting faults (default: 60)', atLeast(1))
  .option('--faults <number>', 'go on until so many faults have run', atLeast(1))
  .option('--workers <number>', 'how many processes take locks', atLeast(2), 3)
  .option('--release', 'every third worker runs the last release')
  .option('--pace <number>', 'callers pause so many times longer', atLeast(1), 1)
  .option('--overlap <number>', 'the most faults at once; 1 times them all', atLeast(1), 6)
  .option('--only <kinds>', 'only these faults, separated by commas', (text) =>
    text.split(',').map((kind) => kind.trim()),
  )
  .addOption(
    new Option('--defect <name>', 'put a defect in on purpose').choices(Object.keys(DEFECTS)),
  )
  .parse()
  .opts<ChaosOptions>();

// Exiting is what stops the servers and the workers.
for (const signal of ['SIGINT', 'SIGTERM', 'SIGHUP']) process.on(signal, () => process.exit(1));

let faultsSoFar = 0;
const startedAt = clock();
const report = await runChaos({
  ...(options.faults === undefined && { seconds: 60 }),
  ...options,
  onRound,
}).catch((error: unknown) => program.error(messageOf(error)));

const { directory, violations, grants, increments, faults, recoveries } = report;
const seconds = Math.round((clock() - startedAt) / 1000);
const fenced = increments.filter(({ wrote }) => wrote === null).length;
console.log(
  `${options.store}, seed ${options.seed}, ${seconds} s, ttl ${TTL} ms: ${faults.length} faults,`,
  `${grants} grants, ${increments.length} increments (${fenced} fenced off),`,
  `${report.results} results of once, ${report.reservations} reservations`,
);
console.log('Recovery from the faults that ran alone, in ms (median / worst):');
const rows = [...new Set(faults.map(({ kind }) => kind))].sort().map((kind) => {
  const alone = recoveries.get(kind) ?? [];
  const row = {
    faults: faults.filter((fault) => fault.kind === kind).length,
    alone: alone.length,
    'a hot key stalled': spread(alone.map(({ stall }) => stall)),
    'all served after healing': spread(alone.map(({ afterHealing }) => afterHealing)),
    'locks lost': sum(alone.map(({ lost }) => lost)),
  };
  return [kind, row];
});
console.table(Object.fromEntries(rows));

for (const { kind, detail } of violations.slice(0, SHOWN_VIOLATIONS)) {
  console.log(`${kind}: ${detail}`);
}
if (violations.length === 0) {
  console.log('No violation.');
} else {
  console.log(`${violations.length} violations. The history is in ${directory}.`);
  process.exitCode = 1;
}

function onRound({ faults, endedAt, stuck }: Round): void {
  const kinds = faults.map(({ kind }) => kind).join(', ') || 'no fault';
  const result = stuck.length > 0 ? 'stuck' : 'served';
  faultsSoFar += faults.length;
  console.error(`${endedAt.toFixed(0)} ${result} after ${kinds} (${faultsSoFar} so far)`);
}

function spread(times: number[]): string {
  return times.length > 0 ? `${median(times).toFixed(0)} / ${max(times).toFixed(0)}` : '';
}

function atLeast(least: number) {
  return (text: string) => {
    if (/^\s*\d+\s*$/.test(text) && Number(text) >= least) return Number(text);
    throw new InvalidArgumentError(`Give a whole number of at least ${least}.`);
  };
}
