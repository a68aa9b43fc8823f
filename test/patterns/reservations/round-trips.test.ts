import { setImmediate as nextTurn } from 'node:timers/promises';
import { expect, it } from 'vitest';
import { MemoryStore } from '../../../lib/index.js';
import { openPatterns } from '../fixture.js';
import { ANN, seats } from './seats.js';

/** Enough turns of the event loop for a call to send all that it can without an answer. */
const TURNS = 10;

/** Answers only once a call has nothing left to send, and counts how often it has to. */
async function roundTripsFor(keys: string | string[]) {
  const store = new MemoryStore();
  const { link, reserve, resume } = await openPatterns(store, { ttl: '1m' });
  const unanswered: (() => void)[] = [];
  link.intercept = (_, carryOut) => new Promise<void>((go) => unanswered.push(go)).then(carryOut);
  const counts: Record<string, number> = {};
  async function count<T>(name: string, call: Promise<T>): Promise<T> {
    const state = { settled: false };
    const outcome = call.finally(() => (state.settled = true));
    for (counts[name] = 0; !state.settled || unanswered.length > 0;) {
      for (let turn = 0; turn < TURNS; turn++) await nextTurn();
      if (!state.settled && unanswered.length > 0) counts[name]++;
      for (const go of unanswered.splice(0)) go();
    }
    return await outcome;
  }

  const { id } = await count('reserve', reserve(keys));
  const reservation = (await count('resume', resume(id)))!;
  await count('release', reservation.release());
  const owned = await count('reserveAsOwner', reserve(keys, ANN));
  await count(
    'run',
    owned.run(() => {}),
  );
  await count('extend', owned.extend('1h'));
  link.intercept = (_, carryOut) => carryOut();
  return counts;
}

it('a reservation takes as few round trips for 100 keys as for 4', async () => {
  const one = { reserve: 3, reserveAsOwner: 7, resume: 2, run: 5, extend: 6, release: 4 };
  expect(await roundTripsFor('k')).toEqual(one);
  for (const count of [4, 100]) {
    expect(await roundTripsFor(seats(count))).toEqual({ ...one, resume: 3, extend: 9 });
  }
});
