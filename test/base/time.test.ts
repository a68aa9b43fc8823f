import { getEventListeners } from 'node:events';
import { expect, it, onTestFinished } from 'vitest';
import { Periodic } from '../../lib/base/periodic.js';
import { within } from '../../lib/base/time.js';
import { SimulatedClock } from '../simulation/clock.js';
import { forever } from '../core/fixture.js';

function setUp() {
  const clock = new SimulatedClock();
  onTestFinished(() => clock.timeline.stop());
  return { clock, closing: new AbortController() };
}

it('repeats work through its failures, and leaves no timer once it is told to stop', async () => {
  const { clock } = setUp();
  let runs = 0;
  const work = () => Promise.reject(new Error(`failure ${++runs}`));
  const task = new Periodic({ pause: () => 100, work }, clock);
  task.wake();
  await clock.sleep(350);
  await task.stop();
  expect([runs, clock.countTimers('all')]).toEqual([3, 0]);
});

it('rests when there is nothing to do, unless it was woken during that round', async () => {
  const { clock } = setUp();
  let runs = 0;
  const work = () => clock.sleep(50).then(() => ++runs < 2);
  const task = new Periodic({ pause: () => 100, work }, clock);
  task.wake();
  await clock.sleep(1000);
  expect([runs, clock.countTimers('all')]).toEqual([2, 0]);
  task.wake();
  await clock.sleep(125);
  task.wake();
  await clock.sleep(1000);
  expect(runs).toBe(4);
});

it('ends a deadline early with the reason of its signal, and leaves nothing behind', async () => {
  const { clock, closing } = setUp();
  const { signal } = closing;
  await within(100, Promise.resolve(), clock, signal);
  await expect(within(100, forever(), clock, signal)).rejects.toThrow('no answer within 100 ms');
  expect(getEventListeners(signal, 'abort')).toEqual([]);

  const waiting = within(100, forever(), clock, signal);
  closing.abort(new Error('closed'));
  await expect(waiting).rejects.toThrow('closed');
  await expect(within(100, forever(), clock, signal)).rejects.toThrow('closed');
  expect(clock.countTimers('all')).toBe(0);
});
