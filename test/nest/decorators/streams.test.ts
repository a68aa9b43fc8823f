import { setImmediate as tick } from 'node:timers/promises';
import {
  concatMap,
  defer,
  firstValueFrom,
  from,
  lastValueFrom,
  map,
  NEVER,
  Observable,
  of,
  retry,
  Subject,
  toArray,
} from 'rxjs';
import { beforeEach, describe, expect, it, vi } from 'vitest';
import { LockBusyError, Locked, LockLostError } from '../../../lib/index.js';
import { type TestLocks, useTestLocks } from '../../../lib/testing/index.js';
import { gate } from '../app.js';

let locks: TestLocks;
beforeEach(async () => void (locks = await useTestLocks()));
const isHeld = async () => (await locks.inspect('feed')).holders.length > 0;

type Make = () => Observable<unknown>;

class Feeds {
  @Locked('feed')
  annotated(make: Make): Observable<unknown> {
    return make();
  }

  @Locked('feed')
  inferred(make: Make) {
    return make();
  }

  @Locked('feed')
  async promised(make: Make) {
    return make();
  }

  @Locked('feed', { maxHold: 20 })
  bounded(): Observable<never> {
    return NEVER;
  }
}
const feeds = new Feeds();

describe.each<[string, (make: Make) => Observable<unknown>]>([
  ['is annotated', (make) => feeds.annotated(make)],
  ['is inferred', (make) => feeds.inferred(make)],
  [
    'comes from an async method',
    (make) => from(feeds.promised(make)).pipe(concatMap((stream) => stream)),
  ],
])('an Observable that %s', (_, call) => {
  it('passes values on as they come, and is locked until it ends', async () => {
    const [source, seen] = [new Subject<number>(), [] as unknown[]];
    const done = call(() => source)
      .pipe(map(String))
      .forEach((value) => void seen.push(value));
    await expect.poll(() => source.observed).toBe(true);
    source.next(1);
    await expect.poll(() => seen).toEqual(['1']);
    expect(await isHeld()).toBe(true);
    source.complete();
    await done;
    expect(await isHeld()).toBe(false);
  });

  it('loses none of the values that it emits at once, also inside another stream', async () => {
    const values = of(0).pipe(
      concatMap(() => call(() => of(1, 2, 3))),
      toArray(),
    );
    expect(await lastValueFrom(values)).toEqual([1, 2, 3]);
  });

  it('stays locked after an unsubscribe, until the promise inside it has ended', async () => {
    const [entered, finish] = [gate(), gate()];
    const subscription = call(() => defer(() => (entered.open(), finish.opened))).subscribe();
    await entered.opened;
    subscription.unsubscribe();
    await tick();
    expect(await locks.tryAcquire('feed')).toBeNull();
    finish.open();
    await expect.poll(isHeld).toBe(false);
  });

  it('passes on its own error, and takes the lock again for a retry', async () => {
    const [error, tokens] = [new Error('no'), new Set<unknown>()];
    const failing = () =>
      defer(() => (tokens.add(locks.current()!.fencingToken), Promise.reject(error)));
    await expect(lastValueFrom(call(failing).pipe(retry(2)))).rejects.toBe(error);
    expect(tokens.size).toBe(3);
    expect(await isHeld()).toBe(false);
  });

  it('fails, and is unsubscribed, when the lock is lost', async () => {
    const source = new Subject<number>();
    const result = firstValueFrom(call(() => source)).catch((error) => error);
    await expect.poll(() => source.observed).toBe(true);
    await locks.lose('feed');
    source.next(1);
    expect(await result).toBeInstanceOf(LockLostError);
    expect(source.observed).toBe(false);
    // Nothing shows when a promise inside it ends, so the key stays closed for the lease.
    expect(await locks.tryAcquire('feed')).toBeNull();
  });

  it('fails when the key is busy', async () => {
    await locks.makeBusy('feed');
    await expect(lastValueFrom(call(() => of(1)))).rejects.toThrow(LockBusyError);
  });

  it('runs inside the lock, while its subscriber stays outside', async () => {
    const inside = () => locks.current() !== undefined;
    const stream = call(() => defer(() => tick().then(inside)));
    expect(await lastValueFrom(stream.pipe(map((source) => [source, inside()])))).toEqual([
      true,
      false,
    ]);
  });
});

it('never runs an annotated method without a subscriber, or for one that left while waiting', async () => {
  const make = vi.fn(() => of(1));
  feeds.annotated(make);
  const lock = await locks.acquire('feed');
  feeds.annotated(make).subscribe().unsubscribe();
  await lock.release();
  await locks.withLock('feed', () => {});
  expect(make).not.toHaveBeenCalled();
});

it.each(['annotated', 'inferred'] as const)(
  'lets an %s stream retry a busy key, also when it is subscribed late',
  async (method) => {
    const busy = await locks.makeBusy('feed');
    const stream = feeds[method](() => of(1)).pipe(
      retry({ count: 1, delay: () => busy.release() }),
    );
    await locks.withLock('other', () => tick());
    expect(await lastValueFrom(stream)).toBe(1);
  },
);

it('frees the key of a promised stream that nobody subscribes to', async () => {
  await feeds.promised(() => of(1));
  await expect.poll(isHeld).toBe(false);
});

it('ends an endless stream at maxHold', async () => {
  await expect(lastValueFrom(feeds.bounded())).rejects.toMatchObject({ reason: 'max-hold' });
  await expect.poll(isHeld).toBe(false);
});
