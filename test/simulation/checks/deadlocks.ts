import { LockDeadlockError } from '../../../lib/base/errors.js';
import type { Call, History, Hold, Span, Transaction } from '../history.js';
import {
  asksForMore,
  awaits,
  covers,
  lifeOf,
  mayEnter,
  meets,
  modeOf,
  pathTo,
  waitOf,
} from './relations.js';

const BROKEN_WITHIN = 2000;

/** Whether the first call cannot enter until the second has. */
type WaitsFor = (call: Call, other: Call) => boolean;

/** Every cycle of waits is broken in time, by one error, and nothing else is. */
export function checkDeadlocks(history: History): void {
  const { calls, plan } = history;
  const victims = calls.filter(({ error }) => error instanceof LockDeadlockError);
  if (plan.deadlocks !== undefined && victims.length !== plan.deadlocks) {
    history.violate('Deadlocks', `${victims.length} calls were ended, not ${plan.deadlocks}`);
  }
  for (const victim of victims) {
    // Another instance's part may have ended while the news of it was on its way.
    const since = plan.calm ? victim.settledAt - 500 : victim.calledAt;
    const span = { from: since, to: victim.settledAt };
    const waiting = calls.filter((call) => meets(waitOf(call), span));
    if (!isInCycle(victim, waiting, mayWaitFor(history, span))) {
      history.violate('Deadlocks', `${victim.name} was ended, and was in no cycle`);
    }
  }
  if (!plan.calm) return;
  for (const call of calls) {
    const span = { from: call.calledAt + 0.01, to: call.calledAt + BROKEN_WITHIN };
    if (!covers(waitOf(call), span) || call.process.closingAt < span.to) continue;
    const waiting = calls.filter((other) => covers(waitOf(other), span));
    if (isInCycle(call, waiting, mustWaitFor(history, span))) {
      history.violate('Deadlocks', `${call.name} was still in a cycle after 2 s`);
    }
  }
}

/** Counts whatever may have held a key at some time in the span. */
function mayWaitFor({ calls }: History, span: Span): WaitsFor {
  const waitsFor = (outer: Call | Transaction, call: Call): boolean =>
    !!pathTo(outer, call)?.every(({ link }) => link !== 'fork' && link !== 'borrow');
  return (call, other) =>
    calls.some((holder) => {
      if (!holder.plan.keys.some((key) => call.plan.keys.includes(key))) return false;
      // A call on several keys, or for an owner, holds some locks while it waits for the rest.
      if (holder === other)
        return holder !== call && (holder.plan.keys.length > 1 || !!holder.plan.owner);
      if ((asksForMore(holder) ? holder.calledAt : holder.enteredAt) > span.to) return false;
      if (waitsFor(holder, other)) return true;
      // A savepoint's callback speaks for its transaction, even if that was forked.
      const { transaction } = holder;
      if (!transaction || transaction !== other.transaction) return false;
      let scope = other.savepoint;
      while (scope && !waitsFor(scope, other)) scope = scope.outer;
      return !!scope && meets(lifeOf(holder), span);
    });
}

/** Counts only exclusive locks that were held throughout, by holders in plain sight. */
function mustWaitFor({ holds, calls }: History, span: Span): WaitsFor {
  const blocks = ({ call: holder, to }: Hold, other: Call): boolean => {
    const { transaction } = holder;
    // A batch's body runs outside its callers' locks, so no cycle is seen through it.
    const path = pathTo(holder, other)?.slice(0, -1);
    if (path?.some(({ parent }) => (parent as Call).merged)) return false;
    if (to > span.to) return holder.plan.kind === 'withLock' && awaits(holder, other, span.from);
    // A transaction does not keep a reservation.
    if (holder.plan.kind === 'reserve') return false;
    const kept = to < span.from && transaction !== undefined && transaction.endedAt > span.to;
    return kept && other.transaction === transaction && awaits(transaction, other, span.from);
  };
  // A call waits for whoever its transaction has lent the key to, and not for the key's first holder.
  const isOpenTo = (call: Call, { call: holder, tokens }: Hold): boolean =>
    mayEnter(call, holder, Infinity) ||
    !!call.transaction?.holds.some(
      (kept) =>
        kept.to < span.to &&
        [...tokens.keys()].some((key) => kept.tokens.has(key) && call.plan.keys.includes(key)),
    );
  // A call asks for its keys in order, and is in no cycle through one that it has yet to ask for.
  const isAskedFor = (call: Call, key: string): boolean =>
    !calls.some(
      (rival) =>
        rival !== call &&
        rival.plan.keys.some((other) => other < key && call.plan.keys.includes(other)) &&
        meets(lifeOf(rival), span),
    );
  return (call, other) =>
    holds.some(
      (hold) =>
        hold.from < span.from &&
        hold.firstLost === Infinity &&
        modeOf(hold.call) === 'exclusive' &&
        call.plan.keys.some((key) => hold.tokens.has(key) && isAskedFor(call, key)) &&
        !isOpenTo(call, hold) &&
        blocks(hold, other),
    );
}

function isInCycle(start: Call, waiting: Call[], waitsFor: WaitsFor): boolean {
  const reached = new Set(waiting.filter((other) => waitsFor(start, other)));
  for (const call of reached) {
    for (const other of waiting) if (waitsFor(call, other)) reached.add(other);
  }
  return reached.has(start);
}
