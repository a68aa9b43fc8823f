import type { Score } from '../harness/race.js';
import { bestPeer, figure, table } from './markdown.js';
import { majorOf, type Saved } from './results.js';

/** One row's results on each version of Node, the newest first. */
type Versions = readonly [Saved, ...Saved[]];

const NOTHING = 'This has not been measured yet.';

/** The generated parts of the page, by the names in its `<!-- table: NAME -->` marks. */
export function pageTables(results: readonly Saved[]): Record<string, string> {
  const sorted = results.toSorted((a, b) => majorOf(b) - majorOf(a));
  const pick = (suites: string[], rows: string[]): Versions[] =>
    suites
      .flatMap((suite) =>
        rows.map((row) => sorted.filter((result) => result.suite === suite && result.row === row)),
      )
      .filter((versions): versions is [Saved, ...Saved[]] => versions.length > 0);
  const redis = (...rows: string[]): Versions[] => pick(['redis'], rows);
  const others = [
    'postgres',
    'mariadb',
    'zookeeper',
    'redis-replica',
    'redis-cluster',
    'redis-quorum',
  ];
  const nearAndFar = (...rows: string[]): string[] => rows.flatMap((row) => [row, `${row}+2ms`]);
  const sql = (...rows: string[]): Saved[] =>
    pick(['postgres', 'mariadb'], rows).map(([newest]) => newest);
  const probes = sorted.filter(({ row, figures }) => figures && row !== 'features');
  return {
    machine: machine(sorted),
    redis: comparison(redis('hot', 'hot-lone', 'slow', 'fresh', 'one', 'keys-100')),
    batches: comparison(redis('batch', 'batch-2ms', 'hot-row', 'batch-alone')),
    traffic: comparison(redis(...nearAndFar('skewed', 'transfer', 'hot-account', 'cart'))),
    'per-item': comparison(
      redis(
        ...nearAndFar('transfer-batch', 'hot-account-batch', 'cart-batch'),
        'fresh-batch',
        'one-batch',
      ),
    ),
    mixed: comparison(
      pick(['redis', 'postgres', 'mariadb', 'zookeeper'], ['readers', 'permits']),
      true,
    ),
    wallet: everyContender(sql(...nearAndFar('wallet'))),
    background: comparison(redis('background', 'background+1ms')),
    once: comparison(redis('kept', 'first', 'first-150')),
    stampede: lastAnswers(redis('stampede').flat()),
    'sql-row': everyContender(sql('hot-row')),
    stores: comparison(pick(others, ['hot', 'fresh', 'one']), true),
    probes: measures(probes),
  };
}

function machine(results: readonly Saved[]): string {
  if (results.length === 0) return NOTHING;
  const list = (values: string[]): string => new Intl.ListFormat('en').format(new Set(values));
  const [machines, nodes] = [results.map((at) => at.machine), results.map((at) => at.node)];
  return `The machine has ${list(machines)}, and ran Node ${list(nodes)}.`;
}

/** A line for each row. A column that no row has is left out. */
function comparison(rows: readonly Versions[], withStore = false): string {
  const lines = rows.map((versions) => {
    const [{ store, title, row, scores, roundTrip }] = versions;
    const [ours, plain] = scores.filter(({ role }) => role === 'ours');
    const best = (role: Score['role']): Score | undefined =>
      scores.filter((score) => score.role === role).sort((a, b) => b.rate - a.rate)[0];
    const release = scores.find(({ name }) => name === `${ours?.name}:release`);
    const trip = roundTrip ? ` (a round trip took ${figure(roundTrip)} ms)` : '';
    return {
      Store: withStore ? store : '',
      Workload: `\`${row}\`: ${title}${trip}`,
      'This library': speed(ours),
      'Best peer': named(bestPeer(scores)),
      ...Object.fromEntries(versions.map((at) => [`Ratio, Node ${majorOf(at)}`, ratio(at)])),
      'Plain `@Locked`': speed(plain?.name === '@Locked' ? plain : undefined),
      'Peer with help': speed(best('aided')),
      'No lock': speed(best('unlocked')),
      'Last release': speed(release),
    };
  });
  return tableOf(lines);
}

function everyContender(results: readonly Saved[]): string {
  const names = new Set(results.flatMap(({ scores }) => scores.map(({ name }) => name)));
  const lines = [...names].map((name) => ({
    Contender: `\`${name}\``,
    ...Object.fromEntries(
      results.map(({ store, roundTrip, scores }) => [
        roundTrip ? `${store}, ${figure(roundTrip)} ms away` : store,
        speed(scores.find((at) => at.name === name)),
      ]),
    ),
  }));
  return tableOf(lines);
}

function lastAnswers(results: readonly Saved[]): string {
  const last = (score?: Score): string => (score ? `${figure(score.max)} ms${fault(score)}` : '');
  const lines = results.map((result) => ({
    Workload: `\`${result.row}\`: ${result.title}, Node ${majorOf(result)}`,
    'This library': last(result.scores.find(({ role }) => role === 'ours')),
    'By hand': last(result.scores.find(({ role }) => role === 'peer')),
  }));
  return tableOf(lines);
}

/** Each probe once, from the first of its results. */
function measures(results: readonly Saved[]): string {
  const firsts = results.filter(
    (result) => result === results.find((at) => at.suite === result.suite && at.row === result.row),
  );
  const lines = firsts.map(({ store, row, title, figures = {} }) => ({
    Measure: `\`${row}\`: ${title}`,
    Store: store,
    Result: Object.entries(figures)
      .map((entry) => entry.join(': '))
      .join('; '),
  }));
  return tableOf(lines);
}

function ratio({ scores }: Saved): string {
  const [ours, peer] = [scores.find(({ role }) => role === 'ours'), bestPeer(scores)];
  return ours && peer ? `${figure(ours.rate / peer.rate)}x` : '';
}

function speed(score?: Score): string {
  return score ? `${figure(score.rate)} (${figure(score.p99)})${fault(score)}` : '';
}

function named(score?: Score): string {
  return score ? `${score.name} ${speed(score)}` : '';
}

function fault({ violations }: Score): string {
  return violations > 0 ? ', lost updates' : '';
}

function tableOf(lines: readonly Record<string, string>[]): string {
  if (lines.length === 0) return NOTHING;
  const all = [...new Set(lines.flatMap((line) => Object.keys(line)))];
  const head = all.filter((column) => lines.some((line) => line[column]));
  const rows = lines.map((line) => head.map((column) => line[column] ?? ''));
  return table(head, rows, Infinity);
}

/** Replaces what stands between each `<!-- table: NAME -->` and the next `<!-- end -->`. */
export function fillPage(page: string, tables: Record<string, string>): string {
  return page.replaceAll(/<!-- table: (\S+) -->[^]*?<!-- end -->/g, (_part, name: string) => {
    if (!tables[name])
      throw new RangeError(`The page asks for a table "${name}" that nothing makes.`);
    return `<!-- table: ${name} -->\n\n${tables[name]}\n\n<!-- end -->`;
  });
}

/** The pages that have such tables. */
export const PAGES = ['docs/benchmarks.md', 'docs/internals/benchmark-method.md'];
