import { byKey, entriesOf, type Entry, type Hold, holdsOf } from './history.js';

export interface Violation {
  readonly kind: 'conflict' | 'token' | 'counter' | 'no-progress' | 'leftover' | 'failure';
  readonly detail: string;
}

/** Everything in a history that the library promises will not happen. */
export function check(history: readonly Entry[]): Violation[] {
  const violations: Violation[] = [];
  const report = (kind: Violation['kind'], details: Iterable<string>) => {
    for (const detail of details) violations.push({ kind, detail });
  };
  for (const [key, holds] of byKey(holdsOf(history))) {
    report('conflict', conflicts(key, holds));
    report('token', backwardTokens(key, holds));
  }
  report('counter', counterFaults(history));
  for (const { stuck, endedAt } of entriesOf(history, 'round')) {
    if (stuck.length > 0) report('no-progress', [`${stuck.join(', ')} by ${endedAt.toFixed(0)}`]);
  }
  for (const { names } of entriesOf(history, 'leftovers')) report('leftover', names);
  for (const { worker, message } of entriesOf(history, 'failure')) {
    report('failure', [`${worker}: ${message}`]);
  }
  return violations;
}

/** No moment may have more holders than the smallest limit among them. */
function* conflicts(key: string, holds: readonly Hold[]) {
  let inside: Hold[] = [];
  for (const hold of holds) {
    inside = [...inside.filter(({ to }) => to > hold.from), hold];
    const limits = inside.flatMap(({ limit }) => (limit === 'shared' ? [] : limit));
    // The readers of one process share a ticket, so a semaphore counts them as one.
    const readers = new Set(inside.filter(({ limit }) => limit === 'shared').map((h) => h.worker));
    if (limits.length + readers.size > Math.min(...limits)) yield describe(key, inside);
  }
}

function* backwardTokens(key: string, holds: readonly Hold[]) {
  const exclusive = holds.filter(({ limit }) => limit === 1);
  for (const [index, hold] of exclusive.entries()) {
    const previous = exclusive[index - 1];
    if (previous && BigInt(hold.tokens[key]!) <= BigInt(previous.tokens[key]!)) {
      yield describe(key, [previous, hold]);
    }
  }
}

function* counterFaults(history: readonly Entry[]) {
  const written = new Set<string>();
  for (const { worker, key, wrote, held } of entriesOf(history, 'increment')) {
    const update = `${key} = ${wrote}`;
    if (wrote === null && held) yield `${key} refused ${worker}, which held it`;
    if (wrote !== null && written.has(update)) yield `an update was lost: ${update} twice`;
    written.add(update);
  }
}

function describe(key: string, holds: readonly Hold[]): string {
  const spans = holds.map(({ worker, limit, tokens, from, to }) => {
    return `${worker} (limit ${limit}, token ${tokens[key]}) ${from.toFixed(2)} to ${to.toFixed(2)}`;
  });
  return `${key}: ${spans.join('; ')}`;
}
