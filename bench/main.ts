// npm run bench: the report goes to standard output as Markdown, and progress to standard error.
import { mkdirSync, writeFileSync } from 'node:fs';
import { InvalidArgumentError, program } from 'commander';
import { runSuite, type Selection } from './harness/run-suite.js';
import { type Filters, findSuites, select } from './harness/select.js';
import { type ChartEntry, drawChart } from './report/chart.js';
import { hardware, section } from './report/markdown.js';

interface Options extends Filters {
  readonly rounds: number;
  readonly seconds?: number;
  readonly profile?: boolean;
  readonly chart?: boolean;
}

const PROFILES = 'build/profiles';
const CHART = 'docs/benchmark.svg';
const SECONDS = { headline: 0.6, wide: 0.5 };

const options = program
  .name('npm run bench --')
  .description('Runs this library beside its peers, on servers that it starts on loopback.')
  .option('--wide', 'also run the other interfaces, features and shapes of load')
  .option('--suite <names>', 'only these suites, separated by commas', names)
  .option('--row <names>', 'only these rows', names)
  .option('--contender <names>', 'only these contenders', names)
  .option('--rounds <count>', 'runs to take the median of', (text) => Math.ceil(positive(text)), 3)
  .option(
    '--seconds <seconds>',
    `length of a run (default: ${SECONDS.wide} to 2, by row)`,
    positive,
  )
  .option('--profile', `write CPU profiles of this library's workers to ${PROFILES}`)
  .option('--chart', `draw ${CHART}, as a run without filters does`)
  .parse()
  .opts<Options>();

// Exiting is what stops the servers and the workers.
for (const signal of ['SIGINT', 'SIGTERM', 'SIGHUP']) process.on(signal, () => process.exit(1));

const suites = choose(await findSuites());
const rowCount = suites.flatMap(({ rows }) => rows).length;
const races: ChartEntry[] = [];
let rowNumber = 0;
if (options.profile) mkdirSync(PROFILES, { recursive: true });

print(`${hardware()} Each figure is the median of at least ${options.rounds} rounds.\n`);
for (const suite of suites) {
  print(`## ${suite.title}\n`);
  const results = runSuite(suite, (row) => {
    const { name, wide } = row;
    const ownSeconds = 'seconds' in row ? row.seconds : undefined;
    const place = `[${++rowNumber}/${rowCount}] ${suite.name} ${name}`;
    if (!process.stderr.isTTY) console.error(place);
    return {
      rounds: options.rounds,
      seconds: options.seconds ?? ownSeconds ?? (wide ? SECONDS.wide : SECONDS.headline),
      profile: options.profile ? `${PROFILES}/${suite.name}-${name}` : undefined,
      progress: (step) => showStatus(`${place}: ${step}`),
    };
  });
  for await (const result of results) {
    print(section(result));
    if ('scores' in result) races.push({ ...result, store: suite.title });
  }
}

if (
  races.some(({ scores }) =>
    scores.some(({ role, violations }) => role === 'ours' && violations > 0),
  )
) {
  program.error('This library let in more callers than it should. See the rows marked WRONG.');
}
if (options.chart ?? !(options.suite || options.row || options.contender || options.profile)) {
  writeFileSync(CHART, drawChart(races));
  console.error(`Drew ${CHART}.`);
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
