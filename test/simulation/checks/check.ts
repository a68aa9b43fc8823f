import type { History } from '../history.js';
import { KEYS } from '../plan.js';
import { checkDeadlocks } from './deadlocks.js';
import { checkTicks } from './cron.js';
import { checkResults, checkRuns } from './once.js';
import { checkReservations, dateReservations } from './reservations.js';
import { checkHolds, checkOutcome, checkUpdates } from './safety.js';
import { checkStall } from './stalls.js';
import {
  checkDeadline,
  checkError,
  checkOrder,
  checkOrderOfSets,
  checkReentry,
  checkShutdown,
} from './waiting.js';

/** Adds to the history each way in which it breaks docs/guarantees.md. */
export function check(history: History): void {
  dateReservations(history);
  for (const key of KEYS) {
    checkHolds(history, key);
    checkUpdates(history, key);
    checkOrder(history, key);
  }
  for (const hold of history.holds) {
    checkOutcome(history, hold);
    checkStall(history, hold);
  }
  for (const call of history.calls) {
    checkDeadline(history, call);
    checkError(history, call);
    checkReentry(history, call);
  }
  checkDeadlocks(history);
  checkResults(history);
  checkRuns(history);
  checkTicks(history);
  checkReservations(history);
  checkOrderOfSets(history);
  checkShutdown(history);
}
