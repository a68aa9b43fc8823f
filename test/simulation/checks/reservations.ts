import { LockBusyError, LockLostError } from '../../../lib/base/errors.js';
import type { Call, History, Hold } from '../history.js';
import { LONGEST_DELAY } from '../network.js';
import { NOT_RESUMED } from '../patterns.js';
import { goneAt, lostData, throughBy } from './outages.js';
import { finalAt, rolledBackAt } from './relations.js';

/** Nobody can ask a reservation whether it is `held`, so this works out until when it had to be. */
export function dateReservations(history: History): void {
  for (const hold of history.holds.filter(({ call }) => call.plan.kind === 'reserve')) {
    const uses = usesOf(history, hold);
    const ends = Math.min(
      endOf(uses),
      // The library may let go as soon as a callback has thrown, before the rollback is through.
      rolledBackAt(hold.call) < Infinity ? hold.from : Infinity,
      ...uses.filter(isRelease).map(takesEffectAt),
      ...history.faults
        .filter(({ kind }) => kind === 'wipe' || kind === 'evict' || kind === 'force-release')
        .map(({ from }) => from),
    );
    hold.to = ends;
    hold.lastHeld = ends > hold.from ? ends : -Infinity;
  }
}

/** A reservation works until it ends and no longer, and then its key is free. */
export function checkReservations(history: History): void {
  for (const call of history.calls) {
    const { name, plan, reservation, result, error, settledAt } = call;
    const wrong = (what: string): void => history.violate('Reservations', `${name} ${what}`);
    if (plan.mustEnter && !call.hold) wrong('was kept out by a reservation that has ended');
    if (!reservation) continue;
    const ended =
      result === NOT_RESUMED || (error instanceof LockLostError && error.reason === 'ended');
    // An owner's other reservations may keep its keys for longer than its own id lasts.
    const uses = history.calls.filter((use) => use.reservation === reservation);
    const lastHeld = Math.min(endOf(uses), ...reservation.parts.map((part) => part.lastHeld));
    if (ended && !call.hold && settledAt < lastHeld)
      wrong('was told that its reservation had ended');
    for (const { call: maker } of plan.kind === 'reserve' ? reservation.parts : []) {
      const own = call === maker || (plan.owner !== undefined && plan.owner === maker.plan.owner);
      if (!own) wrong(`was given ${maker.name}, which is another's`);
    }
  }
}

/** The keys that were asked for as reservations, and that none of those has a right to at `time`. */
export function keysToBeFree(history: History, time: number): string[] {
  const asked = history.calls.filter(({ plan }) => plan.kind === 'reserve');
  const keys = new Set(asked.flatMap(({ plan }) => plan.keys));
  for (const call of asked) {
    for (const key of call.plan.keys) if (mayLast(history, call, key, time)) keys.delete(key);
  }
  return [...keys];
}

function mayLast(history: History, call: Call, key: string, time: number): boolean {
  const { settledAt } = call;
  const reservation = call.reservation?.parts.find(({ tokens }) => tokens.has(key));
  const couldFinish = ({ process }: Call, from: number): boolean =>
    throughBy(history, process, from) < goneAt(history, process);
  // Nobody has the id of one that failed halfway, but an owner can ask for its own again.
  if (!reservation && call.plan.owner && !(call.error instanceof LockBusyError)) return true;
  if (!reservation) return !couldFinish(call, settledAt);
  if (reservation.call !== call) return false;

  const uses = usesOf(history, reservation);
  const expiries = uses.map((use) => Math.min(use.settledAt, time) + (use.plan.lasts ?? 0));
  // A repeated message can bring back a record that was evicted just after it was written.
  const repeats = history.faults.some(({ kind }) => kind === 'flaky') ? LONGEST_DELAY : 0;
  if (Math.max(...expiries) < time || lostData(history, { from: settledAt + repeats, to: time }))
    return false;
  const undoneAt = rolledBackAt(call);
  if (undoneAt > settledAt && couldFinish(call, Math.max(undoneAt, call.transaction?.endedAt ?? 0)))
    return false;
  return !uses.filter(isRelease).some((release) => {
    if (release.settledAt === Infinity || release.error || release.result === NOT_RESUMED)
      return false;
    if (reservation.call.plan.owner && setMayHaveEnded(history, release)) return false;
    return !release.transaction || couldFinish(release, finalAt(release, release.settledAt));
  });
}

/** The release of an owner's set that has ended does nothing, as its keys may be in a newer one. */
function setMayHaveEnded(history: History, release: Call): boolean {
  const { parts } = release.reservation!;
  const { settledAt } = release;
  const endsIt = (use: Call): boolean =>
    use !== release &&
    use.calledAt < settledAt &&
    (isRelease(use) || (use.expiresAt ?? Infinity) < settledAt || rolledBackAt(use) < settledAt);
  const disturbed = history.faults.some(({ from }) => from < settledAt);
  return (
    parts.length > 1 && (disturbed || parts.some((part) => usesOf(history, part).some(endsIt)))
  );
}

function usesOf({ calls }: History, reservation: Hold): Call[] {
  return calls.filter((call) => call.reservation?.parts.includes(reservation));
}

function endOf(uses: Call[]): number {
  return Math.max(...uses.map(({ expiresAt }) => expiresAt ?? 0)) - 1;
}

function isRelease({ plan }: Call): boolean {
  return plan.kind === 'release';
}

/** A release in a transaction waits for the commit, unless it is a fork that outlasts a rollback. */
function takesEffectAt(release: Call): number {
  const { calledAt, settledAt, transaction } = release;
  const undoneAt = rolledBackAt(release);
  if (undoneAt < settledAt) return calledAt;
  return undoneAt < Infinity ? Infinity : (transaction?.endedAt ?? calledAt);
}
