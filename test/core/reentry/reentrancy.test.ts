import { setImmediate as tick, setTimeout as sleep } from 'node:timers/promises';
import { describe, expect, it } from 'vitest';
import { LockBusyError, LockLostError } from '../../../lib/index.js';
import { forever, gate, twoInstances } from '../fixture.js';

const shared = { mode: 'shared' } as const;

describe('a nested call', () => {
  it('enters with the same token and signal, and releases nothing', async () => {
    const { a, b, link } = await twoInstances();
    await a.withLock('k', async (outer) => {
      await a.withLock('k', (inner) => {
        expect(inner.fencingToken).toBe(outer.fencingToken);
        expect(inner.signal).toBe(outer.signal);
        expect(a.current()).toBe(inner);
      });
      expect(a.current()).toBe(outer);
      expect((await b.inspect('k')).holders).toHaveLength(1);
    });
    expect(a.current()).toBeUndefined();
    expect(link.actions).toEqual(['queue', 'remove']);
  });

  it('enters through a lock on another key, and takes the keys that it lacks', async () => {
    const { a, b } = await twoInstances();
    const held = async () => (await b.list()).map(({ key }) => key);
    await a.withLock('x', (outer) =>
      a.withLock('y', async () => {
        await a.withLock(['z', 'x'], async (inner) => {
          expect(inner.fencingTokenOf('x')).toBe(outer.fencingToken);
          expect(inner.fencingToken).toBe(inner.fencingTokenOf('z'));
          expect(await held()).toEqual(['x', 'y', 'z']);
        });
        expect(await held()).toEqual(['x', 'y']);
      }),
    );
  });

  it.each([
    ['takes turns with exclusive siblings', {}, 1],
    ['runs beside shared siblings', shared, 5],
  ])('%s', async (_name, options, most) => {
    const { a } = await twoInstances();
    let [inside, peak] = [0, 0];
    const body = async () => {
      peak = Math.max(peak, ++inside);
      await tick();
      inside--;
    };
    await a.withLock('k', () =>
      Promise.all([1, 2, 3, 4, 5].map(() => a.withLock('k', body, a.settings(options)))),
    );
    expect(peak).toBe(most);
  });

  it('is busy when a sibling outlasts its wait', async () => {
    const { a, b } = await twoInstances();
    const [first, second] = await a.withLock('k', () =>
      Promise.allSettled([
        a.withLock('k', () => sleep(20)),
        a.withLock('k', () => {}, a.settings({ wait: 0 })),
      ]),
    );
    expect(first.status).toBe('fulfilled');
    expect(second).toMatchObject({ reason: expect.any(LockBusyError) });
    expect(await b.list()).toEqual([]);
  });

  it('that starts after the outer call ended acquires afresh', async () => {
    const { a, b } = await twoInstances();
    const later = gate();
    let detached!: Promise<unknown>;
    await a.withLock('k', () => {
      detached = later.opened.then(() => a.withLock('k', () => {}, a.settings({ wait: 0 })));
    });
    await b.acquire('k');
    later.open();
    await expect(detached).rejects.toThrow(LockBusyError);
  });

  it('that is still running keeps the lock after the outer call ended', async () => {
    const { a, b } = await twoInstances();
    const finish = gate();
    let detached!: Promise<boolean>;
    await a.withLock('k', () => {
      detached = a.withLock('k', () =>
        finish.opened.then(() => a.withLock('k', (lock) => lock.held)),
      );
    });
    await expect(b.acquire('k', b.settings({ wait: 0 }))).rejects.toThrow(LockBusyError);
    finish.open();
    expect(await detached).toBe(true);
    expect(await b.list()).toEqual([]);
  });

  it('cannot turn a shared lock into an exclusive one', async () => {
    const { a } = await twoInstances();
    const upgrade = a.withLock('k', () => a.withLock('k', () => {}), a.settings(shared));
    await expect(upgrade).rejects.toThrow(/cannot become exclusive/);
    const several = a.withLock('k', () => a.withLock(['j', 'k'], () => {}), a.settings(shared));
    await expect(several).rejects.toThrow(/cannot become exclusive/);
  });

  it('does not enter as a handle, a semaphore, another instance or when told not to', async () => {
    const { a, b } = await twoInstances({ wait: 0 });
    const busy = (call: Promise<unknown>) => expect(call).rejects.toThrow(LockBusyError);
    await a.withLock('k', async () => {
      await busy(a.acquire('k'));
      await busy(a.withLock('k', () => {}, a.settings({ limit: 1 })));
      await busy(a.withLock('k', () => {}, a.settings({ reentrant: false })));
      await busy(b.withLock('k', () => {}));
    });
    await a.withLock('k', () => busy(a.withLock('k', () => {})), a.settings({ limit: 1 }));
    await a.acquire('k');
    await busy(a.withLock('k', () => {}));
  });

  it("is not what another lock's abort listener makes, whoever brought the news", async () => {
    const { a } = await twoInstances({ wait: 0 });
    const other = await a.acquire('other');
    let listenersCall!: Promise<unknown>;
    other.signal.addEventListener('abort', () => void (listenersCall = a.withLock('k', () => {})));
    await a.withLock('k', async () => {
      await a.forceRelease('other');
      await expect(listenersCall).rejects.toThrow(LockBusyError);
    });
  });

  it('hears of a loss, and none starts afterwards', async () => {
    const { a, b } = await twoInstances();
    const outer = a.withLock('k', async () => {
      await expect(a.withLock('k', () => b.forceRelease('k'))).rejects.toThrow(LockLostError);
      await expect(a.withLock('k', () => expect.unreachable())).rejects.toThrow(LockLostError);
    });
    await expect(outer).rejects.toThrow(LockLostError);
  });

  it('that hangs past its maxHold costs the whole lock', async () => {
    const { a, b } = await twoInstances({ ttl: 60_000 });
    const entered = gate<AbortSignal>();
    void a.withLock(
      'k',
      ({ signal }) => (entered.open(signal), a.withLock('k', forever, a.settings({ maxHold: 20 }))),
    );
    const signal = await entered.opened;
    expect(await b.withLock('k', () => signal.aborted)).toBe(true);
  });
});
