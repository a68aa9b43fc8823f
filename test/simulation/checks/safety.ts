import { LockLostError } from '../../../lib/base/errors.js';
import type { Call, History, Hold, Transaction } from '../history.js';
import { SEMAPHORE } from '../plan.js';
import { BODY_FAILED } from '../workload.js';
import { asksForMore, borrows, conflict, mayEnter, modeOf, pathTo } from './relations.js';

/** Guarantees 1, 2 and 4, and the part of 6 that says who must stay out. */
export function checkHolds(history: History, key: string): void {
  const all = history.holds.filter(({ tokens }) => tokens.has(key)).sort((a, b) => a.from - b.from);
  const holds = all.filter(({ lastHeld }) => lastHeld > -Infinity);
  const isBorrowed = (hold: Hold): boolean => all.some((lender) => borrows(hold, lender, key, all));
  holds.forEach((hold, index) => {
    const { call, from } = hold;
    const token = hold.tokens.get(key)!;
    const earlier = holds.slice(0, index);
    const borrowed = isBorrowed(hold);
    let permits = 1;
    for (const other of earlier) {
      const both = `${call.name} entered ${key} after ${other.call.name}`;
      if (borrowed && borrows(hold, other, key, all)) continue;
      if (borrowed && hasHandedBack(other, from, key, all)) continue;
      const otherToken = other.tokens.get(key)!;
      if (!conflict(call, other.call)) {
        const semaphores = modeOf(call) === 'semaphore' && modeOf(other.call) === 'semaphore';
        if (semaphores && !borrowed && other.lastHeld > from && !isBorrowed(other)) permits++;
        continue;
      }
      if (other.lastHeld > from) history.violate('Exclusion', `${both}, which still held it`);
      else if (isUnaware(other, from)) {
        history.violate('The holder hears first', `${both}, whose signal had not aborted`);
      }
      const exclusive = modeOf(call) === 'exclusive' && modeOf(other.call) === 'exclusive';
      if (exclusive && (token < otherToken || (token === otherToken && !borrowed))) {
        history.violate('Fencing', `${both}, and its token is not larger`);
      }
    }
    if (permits > SEMAPHORE) history.violate('Exclusion', `${call.name} is one too many on ${key}`);
  });
}

/**
 * Takes each exclusive body to read a count and write it back, plus one. A write in a transaction
 * shows to others only after the commit, so a body that begins before that loses an update, unless it
 * is part of that transaction.
 */
export function checkUpdates(history: History, key: string): void {
  if (history.faults.length > 0 || history.calls.some(({ plan }) => plan.options.maxHold)) return;
  const writers = history.holds.filter(
    ({ call, tokens }) => tokens.has(key) && !asksForMore(call) && modeOf(call) === 'exclusive',
  );
  for (const { call, to } of writers) {
    const { transaction } = call;
    if (!transaction?.committed || transaction.endedAt < to) continue;
    for (const { call: next, from } of writers) {
      if (from < to || from > transaction.endedAt) continue;
      const vouched = writers.some((hold) => hold.call.plan.options.reentrant === 'always');
      const isPart = next.transaction === transaction && !isForkOf(transaction, next);
      // What a running holder does with the key, in whatever transaction, is its own affair.
      const isLent = writers.some((hold) => hold.to > from && mayEnter(next, hold.call, from));
      if (vouched || isPart || isLent) continue;
      history.violate('No lost update', `${next.name} read ${key} before ${call.name} committed`);
    }
  }
}

/** Whether the call was started on the side by something in the transaction. */
function isForkOf(transaction: Transaction, call: Call): boolean {
  const { link } = call.origin;
  return (link === 'fork' || link === 'borrow') && !!pathTo(transaction, call);
}

/** Whether all that keeps it is its transaction, under a call in that which has the key again. */
function hasHandedBack(hold: Hold, time: number, key: string, holds: Hold[]): boolean {
  const { transaction } = hold.call;
  if (!transaction || hold.to > time) return false;
  return holds.some(
    (lender) =>
      lender.call.transaction === transaction &&
      lender.to > time &&
      borrows(hold, lender, key, holds),
  );
}

/** Whether a body was running, and could have been told of its loss but was not. */
function isUnaware({ to, abortedAt, call: { process } }: Hold, time: number): boolean {
  if (abortedAt === undefined || Math.min(to, abortedAt, process.crashedAt) < time) return false;
  return !process.stalls.some((stall) => stall.from <= time && time <= stall.to + 0.1);
}

/** Guarantee 3, and that a loss is final. */
export function checkOutcome(history: History, hold: Hold): void {
  const { call, firstLost, lastHeld, abortedAt = Infinity, to } = hold;
  const { name, plan, error, result } = call;
  if (lastHeld > Math.min(firstLost, abortedAt)) {
    history.violate('The holder hears first', `${name} was held again after its loss`);
  }
  if (hold.abortedAt !== undefined && firstLost < abortedAt) {
    history.violate('The holder hears first', `${name} was lost before its signal aborted`);
  }
  if (plan.kind === 'acquire' || plan.kind === 'reserve' || call.settledAt === Infinity) return;
  const silent = (what: string): void => history.violate('Loss is never silent', `${name} ${what}`);
  if (plan.fails) {
    if (error !== BODY_FAILED) silent(`did not reject with its body's error`);
  } else if (error instanceof LockLostError) {
    if (String(error.result) !== name) silent(`was lost, and the error lacks its result`);
  } else if (firstLost < to) silent('was lost, and did not say so');
  else if (result !== name) silent('did not return its result');
}
