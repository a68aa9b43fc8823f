import {
  LockBusyError,
  LockDeadlockError,
  LockLostError,
  LockStoreError,
} from '../../../lib/base/errors.js';
import { type Call, type History, overlap } from '../history.js';
import { LONGEST_DELAY } from '../network.js';
import { DEFAULT_WAIT } from '../plan.js';
import { BODY_FAILED, CANCELLED } from '../workload.js';
import {
  asksForMore,
  awaits,
  conflict,
  lifeOf,
  mayEnter,
  modeOf,
  pathTo,
  transactionsOf,
  waitOf,
} from './relations.js';

/** Timers count whole milliseconds, and a few may follow each other. */
const ROUNDING = 3;
const LONGEST_TURN = 10;
const STEPS_OF_A_PATTERN = 3;

/** Guarantee 7: a wait is a deadline. */
export function checkDeadline(history: History, call: Call): void {
  const { name, plan, process, enteredAt, cancelledAt, error } = call;
  const { wait } = plan.options;
  const span = waitOf(call);
  const waited = (span.to - span.from) * process.rate;
  const late = (what: string): void =>
    history.violate('Deadlines', `${name} ${what} after ${waited.toFixed(1)} ms of its ${wait}`);
  const stalled = (stalls: typeof process.stalls): number =>
    stalls.reduce((sum, stall) => sum + overlap(stall, span) * process.rate, 0);

  const asksMore = asksForMore(call);
  const timeout = Math.max(500, history.plan.ttl / 3);
  const firstAnswer = wait === 0 ? timeout : 0;
  if (asksMore && !history.plan.calm) {
    // Each of its steps gets the time for one answer, however late that is. A call that fails
    // with its lock in hand also waits for the release.
    const steps = STEPS_OF_A_PATTERN * (1000 + firstAnswer) + timeout;
    // A run may first have to resume its reservation, which has a wait of its own.
    const resuming = plan.kind === 'run' ? DEFAULT_WAIT : 0;
    if (waited > wait + resuming + steps + stalled(process.stalls)) late('was answered');
    return;
  }
  // After a run that was cut off, `once` gives its result half a second to arrive.
  const grace = plan.kind === 'once' && history.faults.length > 0 ? 550 : 0;
  const extra = asksMore ? 12 * history.plan.latency + grace : 0;
  if (enteredAt < Infinity) {
    const excused = stalled(process.stalls.filter(({ inBody }) => inBody)) + extra;
    if (wait > 0 && waited > Math.max(wait, 500) + excused + ROUNDING) late('entered');
    if (cancelledAt + excused + 0.01 < enteredAt) late('entered, though cancelled,');
  }
  // A call that asks once has a second try if the store has long been silent.
  const tries = wait === 0 && !history.plan.calm ? 2 : 1;
  if (waited > wait + tries * (1000 + firstAnswer) + stalled(process.stalls) + ROUNDING)
    late('was answered');
  const timedOut = error instanceof LockBusyError && !(error instanceof LockDeadlockError);
  if (timedOut && waited < wait - ROUNDING) late('was refused as busy');
}

/** Guarantees 6 and 7: every failure has a cause, and is named after it. */
export function checkError(history: History, call: Call): void {
  const { error, name } = call;
  if (error === undefined || hasCause(history, call)) return;
  history.violate('Errors have a cause', `${name} failed with ${String(error as Error)}`);
}

function hasCause(history: History, call: Call): boolean {
  const { error, process, settledAt } = call;
  const { calm } = history.plan;
  const closing = process.closingAt < settledAt;
  if (error === CANCELLED) return call.cancelledAt < settledAt;
  if (error === BODY_FAILED) return call.enteredAt < settledAt;
  if (error instanceof LockDeadlockError) return true;
  if (error instanceof LockBusyError)
    return wasBusy(history, call, error.key.replace('reservation:', ''));
  const forced = history.faults.some(({ kind }) => kind === 'force-release');
  if (error instanceof LockStoreError) return !calm || closing || forced;
  if (error instanceof LockLostError) {
    if (error.reason === 'max-hold') return history.calls.some(({ plan }) => plan.options.maxHold);
    if (error.reason === 'shutdown') return closing;
    if (error.reason === 'ended') return call.reservation !== undefined && !call.hold;
    return !calm || forced;
  }
  if (String(error as Error).includes('would wait for its own transaction'))
    return !!call.transaction;
  const around = history.holds.filter(
    (hold) =>
      pathTo(hold.call, call) ?? transactionsOf(call).some(({ holds }) => holds.includes(hold)),
  );
  const weaker = around.some((hold) => modeOf(hold.call) !== 'exclusive');
  return weaker && String(error as Error).includes('cannot become');
}

/** Whether some other call was in the way, and this process could know that. */
function wasBusy({ calls, plan, faults }: History, call: Call, key: string): boolean {
  const { from, to } = waitOf(call);
  // A process that slept through its lease cannot know what became of its ticket.
  const slept = call.process.stalls.some((stall) => overlap(stall, { from, to }) > plan.ttl / 2);
  if (slept && faults.some(({ kind }) => kind !== 'freeze' && kind !== 'block')) return true;
  // A ticket that could not be removed stays for a `ttl` after its last request has arrived.
  const healed = Math.max(0, ...faults.map((fault) => fault.to));
  const lingers = plan.calm ? 8 * plan.latency + ROUNDING : healed + 2 * plan.ttl + LONGEST_DELAY;
  const rivals = calls.filter((other) => {
    if (other === call || !other.plan.keys.includes(key)) return false;
    const life = lifeOf(other);
    const lends = (other.hold?.to ?? 0) > to && mayEnter(call, other, from + 0.01);
    return life.from <= to && from <= life.to + lingers && !lends;
  });
  const cutOff = faults.some(
    (fault) =>
      (fault.kind === 'silence' || fault.kind === 'refuse') &&
      fault.instance === call.process.instance &&
      fault.from < from &&
      to < fault.to,
  );
  return rivals.some(({ process }) => !cutOff || process === call.process);
}

/** Guarantee 6: a nested call that its holder awaits, and that has no sibling, enters at once. */
export function checkReentry(history: History, call: Call): void {
  const { parent } = call.origin;
  if (!parent || !('plan' in parent) || !awaits(parent, call, call.calledAt + 0.01)) return;
  const { keys } = call.plan;
  if (asksForMore(call)) return;
  if (parent.hold!.firstLost < Infinity) return;
  if (!mayEnter(call, parent, Infinity) || modeOf(parent) !== 'exclusive') return;
  if (!keys.every((key) => parent.plan.keys.includes(key))) return;
  const inside = history.calls.filter(
    (other) => other !== call && other.calledAt < call.settledAt && pathTo(parent, other),
  );
  if (inside.some((other) => !pathTo(call, other)) || !history.plan.calm) return;
  const { from, to } = waitOf(call);
  if (to - from > 1 || call.error instanceof LockBusyError) {
    history.violate('Re-entry', `${call.name} had to wait for ${parent.name}, which awaits it`);
  }
}

/** Guarantee 5, for the calls on one key that are outside every lock. */
export function checkOrder(history: History, key: string): void {
  const all = history.calls.filter(({ plan }) => plan.keys.includes(key));
  const plain = all.filter(
    ({ plan, origin, enteredAt }) =>
      !origin.parent && enteredAt < Infinity && plan.keys.length === 1 && plan.kind === 'withLock',
  );
  const { calm, latency } = history.plan;
  for (const call of plain) {
    const overtakers = plain.filter(
      (other) =>
        other.calledAt > call.calledAt && other.enteredAt < call.enteredAt && conflict(call, other),
    );
    const unfair = ({ name }: Call): void =>
      history.violate('No starvation', `${name} overtook ${call.name} on ${key}`);
    overtakers.filter(({ process }) => process === call.process).forEach(unfair);

    // A caller with company in its own process may not have had a ticket yet.
    const near = { from: call.calledAt - 8 * latency, to: call.enteredAt };
    const alone = (other: Call): boolean =>
      other === call || other.process !== call.process || overlap(lifeOf(other), near) === 0;
    if (!calm || !all.every(alone) || all.some((other) => modeOf(other) === 'semaphore')) continue;
    // Another process may have had one ticket ahead of its own, and so one turn.
    const queued = call.calledAt + 4 * latency + LONGEST_TURN + ROUNDING;
    const late = overtakers.filter(({ calledAt }) => calledAt > queued);
    for (const other of late) {
      const first = late.find(({ process }) => process === other.process)!;
      if (other.enteredAt > first.enteredAt + LONGEST_TURN + 1) unfair(other);
    }
  }
}

/** Guarantee 5, for the calls of one process on the same several keys. */
export function checkOrderOfSets(history: History): void {
  // A call that loses one of its keys before it has them all starts over.
  if (history.faults.length > 0) return;
  const sets = history.calls.filter(
    ({ plan, origin, enteredAt }) =>
      !origin.parent && enteredAt < Infinity && plan.keys.length > 1 && plan.kind === 'withLock',
  );
  const keysOf = ({ plan }: Call): string => plan.keys.toSorted().join();
  for (const call of sets) {
    for (const other of sets) {
      if (other.process !== call.process || keysOf(other) !== keysOf(call)) continue;
      if (other.calledAt <= call.calledAt || other.enteredAt >= call.enteredAt) continue;
      if (!conflict(call, other)) continue;
      history.violate('No starvation', `${other.name} overtook ${call.name} on ${keysOf(call)}`);
    }
  }
}

/** Guarantee 8: shutdown ends, and takes no new work. */
export function checkShutdown(history: History): void {
  const { shutdownTimeout, ttl } = history.plan;
  for (const { name, closingAt, closedAt, rate, stalls, crashedAt } of history.processes) {
    if (closingAt === Infinity || crashedAt < Infinity) continue;
    const span = { from: closingAt, to: closedAt };
    const stalled = stalls.reduce((sum, stall) => sum + overlap(stall, span), 0);
    const longest = 2 * shutdownTimeout + 6 * Math.max(500, ttl / 3);
    if ((closedAt - closingAt - stalled) * rate > longest) {
      history.violate('Shutdown', `${name} took ${(closedAt - closingAt).toFixed(0)} ms to close`);
    }
  }
  for (const { name, process, calledAt, enteredAt, origin, plan } of history.calls) {
    // It may still join a batch that is waiting.
    if (plan.kind === 'batch') continue;
    const tooLate = origin.parent ? process.closedAt : process.closingAt;
    if (calledAt > tooLate && enteredAt < Infinity) {
      history.violate('Shutdown', `${name} was let in after ${process.name} began to close`);
    }
  }
}
