// npm run bench: the report goes to standard output as Markdown, and progress to standard error.
import { mkdirSync, rmSync } from 'node:fs';
import { InvalidArgumentError, Option, program } from 'commander';
import { buildRelease } from '../test/release/released.js';
import { type Build, parseBuild, withBuilds } from './harness/builds.js';
import { runSuite, type Selection } from './harness/run-suite.js';
import { type Filters, findSuites, select } from './harness/select.js';
import { hardware, section } from './report/markdown.js';
import { PAGE_RESULTS, saveResult } from './report/results.js';

interface Options extends Filters {
  readonly rounds: number;
  readonly seconds?: number;
  readonly profile?: boolean;
  readonly warmUp?: number;
  readonly release?: boolean;
  readonly build?: Build[];
  readonly save?: string;
}

const PROFILES = 'build/profiles';
const SECONDS = 0.6;

const options = program
  .name('npm run bench --')
  .description('Runs this library beside its peers, on servers that it starts on loopback.')
  .option('--wide', 'also run the other interfaces, features and shapes of load')
  .option('--suite <names>', 'only these suites, separated by commas', names)
  .option('--row <names>', 'only these rows', names)
  .option('--contender <names>', 'only these contenders', names)
  .option('--rounds <count>', 'runs to take the median of', (text) => Math.ceil(positive(text)), 3)
  .option('--seconds <seconds>', `length of a run (default: ${SECONDS} or 1, by row)`, positive)
  .option('--warm-up <seconds>', 'the longest warm-up, for a quick check', positive)
  .option('--release', 'also run the released version, built from the history')
  .option('--build <name=folder>', 'also run the build of this library in that folder', builds)
  .option('--profile', `write CPU profiles of this library's workers to ${PROFILES}`)
  .addOption(new Option('--save [file]', 'merge each result into a file').preset(PAGE_RESULTS))
  .parse()
  .opts<Options>();

// Exiting is what stops the servers and the workers.
for (const signal of ['SIGINT', 'SIGTERM', 'SIGHUP']) process.on(signal, () => process.exit(1));

const chosen = choose(await findSuites());
const others = [...(options.release ? [await release()] : []), ...(options.build ?? [])];
const suites = chosen.map((suite) => withBuilds(suite, others));
const rowCount = suites.flatMap(({ rows }) => rows).length;
let wrong = false;
let rowNumber = 0;
if (options.profile) mkdirSync(PROFILES, { recursive: true });

print(
  `${hardware()}, Node ${process.version}. Each figure is the median of at least ${options.rounds} rounds.\n`,
);
for (const suite of suites) {
  print(`## ${suite.title}\n`);
  const results = runSuite(suite, (row) => {
    const { name } = row;
    const ownSeconds = 'seconds' in row ? row.seconds : undefined;
    const place = `[${++rowNumber}/${rowCount}] ${suite.name} ${name}`;
    if (!process.stderr.isTTY) console.error(place);
    return {
      rounds: options.rounds,
      seconds: options.seconds ?? ownSeconds ?? SECONDS,
      longestWarmUp: options.warmUp,
      profile: options.profile ? `${PROFILES}/${suite.name}-${name}` : undefined,
      progress: (step) => showStatus(`${place}: ${step}`),
    };
  });
  for await (const result of results) {
    print(section(result));
    if (options.save) saveResult(options.save, suite, result);
    const scores = 'scores' in result ? result.scores : [];
    wrong ||= scores.some(({ role, violations }) => role === 'ours' && violations > 0);
  }
}

if (wrong) {
  program.error('This library let in more callers than it should. See the rows marked WRONG.');
}

async function release(): Promise<Build> {
  const { folder } = await buildRelease();
  process.once('exit', () => rmSync(folder, { recursive: true }));
  return { name: 'release', folder };
}

function builds(text: string, earlier: Build[] = []): Build[] {
  try {
    return [...earlier, parseBuild(text)];
  } catch (error) {
    throw new InvalidArgumentError((error as Error).message);
  }
}

function choose(all: Selection[]): Selection[] {
  try {
    return select(all, options);
  } catch (error) {
    return program.error((error as Error).message);
  }
}

function print(text: string): void {
  showStatus('');
  console.log(text);
}

function showStatus(text: string): void {
  if (process.stderr.isTTY) process.stderr.write(`\r\x1b[K${text}`);
}

function names(text: string, earlier: string[] = []): string[] {
  return [...earlier, ...text.split(',').map((name) => name.trim())];
}

function positive(text: string): number {
  if (Number(text) > 0 && Number.isFinite(Number(text))) return Number(text);
  throw new InvalidArgumentError('Give a number above 0.');
}
