import { describe, expect, it } from 'vitest';
import { systemClock } from '../../../lib/base/clock.js';
import { LockConfigError } from '../../../lib/index.js';
import { Outbox } from '../../../lib/core/lease/outbox.js';
import { twoInstances } from '../fixture.js';

describe('options', () => {
  it.each([
    [{ limit: '5' }, { limit: 5, semaphore: true }],
    [{ reentrant: 'false' }, { reentrant: false }],
    [{ reentrant: ' Always ' }, { reentrant: 'always' }],
    [{ wait: 'Infinity' }, { wait: Infinity }],
    [{ wait: '2 MINUTES' }, { wait: 120_000 }],
    [{ release: 'BACKGROUND' }, { release: 'background' }],
  ])('%j, as from a variable, is read as meant', async (options: any, settings) => {
    const { a } = await twoInstances();
    expect(a.settings(options)).toMatchObject(settings);
  });

  it.each([
    [{ wait: '1M' }, 'minutes or months'],
    [{ maxHold: '3 M' }, 'minutes or months'],
    [{ wait: '' }, 'a time such as'],
    [{ limit: '' }, 'a whole number'],
    [{ limit: '2.5' }, 'a whole number'],
    [{ reentrant: 'maybe' }, `true, false or 'always'`],
  ])('%j is refused', async (options: any, cause) => {
    const { a } = await twoInstances();
    expect(() => a.settings(options)).toThrow(cause);
  });

  it.each(['label', 'note', 'wait'])('a huge %s is refused in a short message', async (name) => {
    const { a } = await twoInstances();
    expect(() => a.settings({ [name]: 'x'.repeat(1e6) })).toThrow(/^.{20,300}$/);
  });

  it('a huge note is refused without being read to its end', async () => {
    const { a } = await twoInstances();
    let read = 0;
    const note = Array.from({ length: 100_000 }, () => ({ toJSON: () => ++read }));
    expect(() => a.settings({ note })).toThrow(LockConfigError);
    expect(read).toBeLessThanOrEqual(1000);
  });
});

it('calls nest 250 deep, and the next is refused with nothing left held', async () => {
  const { a } = await twoInstances();
  let depth = 0;
  const descend = (): Promise<void> => a.withLock('k', () => (depth++, descend()));
  await expect(descend()).rejects.toThrow('at most 250 deep');
  expect([depth, await a.list()]).toEqual([250, []]);
});

it('an outbox sends 400,000 requests that have piled up behind a release', async () => {
  let sent = 0;
  const channel = {
    clock: systemClock,
    timeout: 60_000,
    longestBackoff: 0,
    batches: 0,
    send: (requests: readonly unknown[]) => void (sent += requests.length),
    healthChanged() {},
    stalledSince: () => false,
  };
  const outbox = new Outbox(channel, Infinity);
  const sender: any = { nextRequest: () => ({}) };
  for (let count = 1; count < 400_000; count++) outbox.post(sender, false);
  outbox.post(sender, true);
  await expect.poll(() => sent).toBe(400_000);
  outbox.close();
});
