import { LockLostError } from '../../../lib/base/errors.js';
import { outermost } from '../database.js';
import type { Call, Hold, Origin, Span, Transaction } from '../history.js';

export function modeOf({ plan: { options } }: Call): 'exclusive' | 'shared' | 'semaphore' {
  return options.limit ? 'semaphore' : (options.mode ?? 'exclusive');
}

export function conflict(a: Call, b: Call): boolean {
  return modeOf(a) === 'exclusive' || modeOf(b) === 'exclusive';
}

/** Whether it deals with records too, and so may hold locks without having entered. */
export function asksForMore({ plan }: Call): boolean {
  return !['withLock', 'acquire', 'batch'].includes(plan.kind);
}

/** The links from a call up to something that it came from, or `undefined` if it did not. */
export function pathTo(outer: Call | Transaction, call: Call): Origin[] | undefined {
  const path: Origin[] = [];
  for (let origin: Origin | undefined = call.origin; origin; origin = origin.parent?.origin) {
    path.push(origin);
    if (origin.parent === outer) return path;
  }
  return undefined;
}

/** Whether `outer` awaits the call in plain sight by that time. */
export function awaits(outer: Call | Transaction, call: Call, time: number): boolean {
  return pathTo(outer, call)?.every(({ awaitedFrom }) => awaitedFrom <= time) ?? false;
}

/** Whether the rules for re-entry let `call` into `outer` by that time. */
export function mayEnter(call: Call, outer: Call, time: number): boolean {
  const path = pathTo(outer, call);
  if (!path || path.some(({ link }) => link === 'detached')) return false;
  if (path.slice(0, -1).some(({ parent }) => (parent as Call).merged)) return false;
  const both = [call, outer];
  if (both.some((one) => one.plan.kind === 'acquire' || modeOf(one) === 'semaphore')) return false;
  if (call.plan.options.reentrant === false || call.plan.kind === 'reserve') return false;
  return both.some(({ plan }) => plan.options.reentrant === 'always') || awaits(outer, call, time);
}

/** The transactions that the call may have taken its lock in. */
export function transactionsOf({
  transaction,
  transactions,
  enteredAt,
  settledAt,
}: Call): Transaction[] {
  if (!transaction) return [];
  return transaction.endedAt < Math.min(enteredAt, settledAt) ? transactions : [transaction];
}

/** Whether the transaction, or a savepoint in it, awaits the call. `'always'` vouches for that. */
function isPartOf(
  transaction: Transaction,
  { call, from }: Hold,
  key: string,
  holds: Hold[],
): boolean {
  const around = holds.map((hold) => hold.call).filter((outer) => pathTo(outer, call));
  const keepers = transaction.holds
    .filter(({ tokens }) => tokens.has(key))
    .map((kept) => kept.call);
  if ([call, ...keepers, ...around].some(({ plan }) => plan.options.reentrant === 'always'))
    return true;
  for (
    let origin: Origin | undefined = call.origin;
    origin?.parent;
    origin = origin.parent.origin
  ) {
    const { parent } = origin;
    if ('holds' in parent && outermost(parent) === transaction) return awaits(parent, call, from);
  }
  return false;
}

/** Whether `hold` may have the key from `lender`, directly or through others of `holds`. */
export function borrows(hold: Hold, lender: Hold, key: string, holds: Hold[]): boolean {
  const directly = (from: Hold): boolean => {
    if (from.from >= hold.from || from.tokens.get(key) !== hold.tokens.get(key)) return false;
    const { transaction } = hold.call;
    const kept =
      from.to < hold.from &&
      transactionsOf(hold.call).some(
        (one) => one.holds.includes(from) && isPartOf(one, hold, key, holds),
      );
    // A release holds the key for its transaction, under the run that it is made in, if any.
    const reservation = from.call.reservation?.parts.find(({ tokens }) => tokens.has(key)) ?? from;
    const released =
      !!transaction?.released.includes(reservation) &&
      (from === reservation || !!pathTo(from.call, hold.call));
    if (kept || released) return true;
    return (
      !!hold.call.reservation?.parts.includes(from) || mayEnter(hold.call, from.call, hold.from)
    );
  };
  return holds.some(
    (from) => directly(from) && (from === lender || borrows(from, lender, key, holds)),
  );
}

/** From a call's start until it has let go of all that it had. */
export function lifeOf(call: Call): Span {
  const { calledAt, settledAt, transaction, hold, process, plan } = call;
  const mayHaveHeld = hold ?? (asksForMore(call) || call.error instanceof LockLostError);
  const kept = mayHaveHeld && transaction ? transaction.endedAt : 0;
  const to = Math.max(settledAt, kept, hold?.to ?? 0);
  const end = Math.min(to, process.crashedAt);
  // When a reservation has to be gone is left to its own check.
  return { from: calledAt, to: plan.kind === 'reserve' ? Infinity : end };
}

/** From a call's start until it entered or was refused. */
export function waitOf({ calledAt, enteredAt, settledAt, process }: Call): Span {
  return { from: calledAt, to: Math.min(enteredAt, settledAt, process.crashedAt) };
}

export function meets(a: Span, b: Span): boolean {
  return a.from <= b.to && b.from <= a.to;
}

export function covers(a: Span, b: Span): boolean {
  return a.from <= b.from && b.to <= a.to;
}

/** When the first of the call's savepoints and its transaction rolled back. `-Infinity` for "perhaps". */
export function rolledBackAt(call: Call): number {
  // A fork may outlast its transaction, and then nobody can say what became of its work.
  let time = call.transaction && call.transaction.endedAt < call.settledAt ? -Infinity : Infinity;
  for (let scope = call.savepoint; scope; scope = scope.outer) {
    if (scope.committed) continue;
    time = Math.min(time, scope.endedAt > call.transaction!.endedAt ? -Infinity : scope.endedAt);
  }
  return time;
}

/** From when no rollback can undo what the call had done by `time`. */
export function finalAt(call: Call, time: number): number {
  if (rolledBackAt(call) < Infinity) return Infinity;
  for (let scope = call.savepoint; scope; scope = scope.outer) time = Math.max(time, scope.endedAt);
  return time;
}
