import { byKey, entriesOf, type Entry, type Hold, holdsOf } from './history.js';
import { KEEP, TTL } from './keys.js';

export interface Violation {
  readonly kind:
    'conflict' | 'token' | 'counter' | 'repeat' | 'stall' | 'no-progress' | 'leftover' | 'failure';
  readonly detail: string;
}

/** Everything in a history that the library promises will not happen. */
export function check(history: readonly Entry[]): Violation[] {
  const violations: Violation[] = [];
  const report = (kind: Violation['kind'], details: Iterable<string>) => {
    for (const detail of details) violations.push({ kind, detail });
  };
  const mayHaveForgotten = dataLossIn(history);
  const binding = holdsOf(history).filter(({ unrenewed, from, to }) => {
    return !unrenewed || !mayHaveForgotten(from, to);
  });
  for (const [key, holds] of byKey(binding)) {
    report('conflict', conflicts(key, holds));
    report('token', backwardTokens(key, holds));
  }
  report('counter', counterFaults(history));
  report('repeat', repeats(history, mayHaveForgotten));
  for (const { faults, stuck, endedAt } of entriesOf(history, 'round')) {
    // A stall may cost a lock only if something else is wrong too.
    if (faults.every(({ kind }) => kind === 'worker-stall')) {
      const lost = faults.filter(({ lostLock, from }) => lostLock && !mayHaveForgotten(from, from));
      report(
        'stall',
        lost.map(({ victim, lostLock }) => `${victim}: ${lostLock}`),
      );
    }
    if (stuck.length > 0) report('no-progress', [`${stuck.join(', ')} by ${endedAt.toFixed(0)}`]);
  }
  for (const { names } of entriesOf(history, 'leftovers')) report('leftover', names);
  for (const { worker, message } of entriesOf(history, 'failure')) {
    report('failure', [`${worker}: ${message}`]);
  }
  return violations;
}

/** Results and reservations are only as durable as the store's data. Locks have no such excuse. */
function dataLossIn(history: readonly Entry[]): (from: number, to: number) => boolean {
  const spans = entriesOf(history, 'round').flatMap(({ faults, endedAt }) => {
    // A failover can go on for a while after everyone has been served.
    return faults.flatMap(({ forgets, from }) => (forgets ? { from, to: endedAt + 2 * TTL } : []));
  });
  // A write from shortly before a fault may not have reached a replica.
  return (from, to) => spans.some((span) => span.from < to + TTL && from < span.to);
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
    if (hold.reservation && hold.reservation === previous?.reservation) continue;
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

/** Once a result has been given out, the body must not run to another while the first is kept. */
function* repeats(history: readonly Entry[], excused: (from: number, to: number) => boolean) {
  const latest = new Map<string, number>();
  for (const { key, ranAt } of entriesOf(history, 'result').sort((a, b) => a.ranAt - b.ranAt)) {
    const earlier = latest.get(key) ?? -Infinity;
    // The store rounds its times.
    if (ranAt !== earlier && ranAt < earlier + KEEP - 2 && !excused(earlier, ranAt)) {
      yield `${key} ran at ${earlier.toFixed(2)} and again at ${ranAt.toFixed(2)}`;
    }
    latest.set(key, ranAt);
  }
}

function describe(key: string, holds: readonly Hold[]): string {
  const spans = holds.map(({ worker, limit, tokens, from, to }) => {
    return `${worker} (limit ${limit}, token ${tokens[key]}) ${from.toFixed(2)} to ${to.toFixed(2)}`;
  });
  return `${key}: ${spans.join('; ')}`;
}
