import type { Call, History } from '../history.js';
import { covers, meets } from './relations.js';

/** No tick is dropped, and none runs that a later one has replaced. `checkRuns` finds second runs. */
export function checkTicks(history: History): void {
  const fired = history.calls.filter(({ plan }) => plan.kind === 'tick');
  for (const call of fired) {
    const { name, process, plan } = call;
    const next = fired.find((other) => other.process === process && other.calledAt > call.calledAt);
    if (next && call.hold && isCutOff(history, call, next)) {
      history.violate('Cron', `${name} ran, though its instance had missed ${next.name} too`);
    }
    const finished = fired.some(
      (other) => other.plan === plan && other.hold && other.hold.to < Infinity,
    );
    if (!finished && hadTime(history, call)) history.violate('Cron', `${name} was dropped`);
  }
}

/** Whether the instance could not reach the store from one tick until the other. */
function isCutOff({ faults }: History, call: Call, next: Call): boolean {
  return faults.some(
    (fault) =>
      (fault.kind === 'silence' || fault.kind === 'refuse') &&
      fault.instance === call.process.instance &&
      covers(fault, { from: call.calledAt, to: next.calledAt }),
  );
}

/** Whether the instance lived on, and every fault was over in good time before its next tick. */
function hadTime({ faults, plan }: History, { process, calledAt, plan: { steps } }: Call): boolean {
  if (Math.min(process.crashedAt, process.closingAt) < Infinity) return false;
  const due = calledAt + plan.job!.every * 0.9;
  // Until every run is over, a fault may cut off the one that another instance has begun.
  const quiet = { from: due - 2 * plan.ttl - 3000, to: due + 15_000 + steps[0]!.time };
  // After a stall, a tick fires late.
  return process.stalls.length === 0 && !faults.some((fault) => meets(fault, quiet));
}
