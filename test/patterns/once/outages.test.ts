import { once as event } from 'node:events';
import { setImmediate } from 'node:timers/promises';
import { describe, expect, it, vi } from 'vitest';
import {
  LockDeadlockError,
  type LockHandle,
  LockLostError,
  LockStoreError,
} from '../../../lib/index.js';
import { untilEmpty, untilWaiting } from '../../../lib/testing/contract-fixture.js';
import { gate } from '../../core/fixture.js';
import { errorOf, fleet, inTransaction, never, slowBody } from '../fixture.js';

describe('a result that the store refuses', () => {
  it('goes to its caller at once, while the others wait until it is stored', async () => {
    const { a, b } = await fleet();
    let heal!: () => void;
    expect(await a.once('k', () => ((heal = a.link.refuse('write')), 'done'))).toBe('done');
    expect(await a.once('k', never)).toBe('done');
    const other = b.once('k', never);
    await untilWaiting(b.locker, 'k', 1);
    heal();
    expect(await other).toBe('done');
    await untilEmpty(b.locker);
  });

  it.each([
    ['in the body', <T>(work: () => Promise<T>) => work()],
    ['at the commit', inTransaction],
  ])('is stored after an outage %s that outlasts the lock', async (_, around) => {
    const { a, b } = await fleet({ ttl: 400 });
    let heal!: () => void;
    expect(await around(() => a.once('k', () => ((heal = a.link.refuse()), 'done')))).toBe('done');
    const other = b.once('k', never);
    await expect
      .poll(async () => (await b.locker.inspect('k')).holders, { interval: 2, timeout: 5000 })
      .toMatchObject([{ local: true, mode: 'exclusive' }]);
    heal();
    expect(await other).toBe('done');
  });

  it('holds up shutdown until it is stored, even with its lock lost', async () => {
    const { a, b } = await fleet({ shutdownTimeout: '5s' });
    let heal!: () => void;
    const body = async () => {
      await a.locker.forceRelease('k');
      heal = a.link.refuse();
      return 'done';
    };
    await errorOf(a.once('k', body));
    const closing = a.locker.close();
    const tries = a.link.argsOf('write').length;
    a.link.refuse('write');
    await expect.poll(() => a.link.argsOf('write').length).toBeGreaterThan(tries + 2);
    heal();
    await closing;
    expect(await b.once('k', never)).toBe('done');
  });

  it('is given up, with a warning, once shutdownTimeout is over', async () => {
    const { a } = await fleet({ shutdownTimeout: 20 });
    const warn = vi.spyOn(a.locker, 'warn');
    await a.once('k', () => void a.link.refuse('write'));
    await a.locker.close();
    await expect.poll(() => warn.mock.calls[0]?.[0]).toContain('"k" has run, but may run again');
  });
});

describe('a store that takes no records', () => {
  it('fails a call at the end of its wait, and not of a ttl', async () => {
    const { a } = await fleet({ ttl: '1h' });
    a.link.refuse('write');
    expect(await errorOf(a.once('k', never, { wait: 0 }))).toBeInstanceOf(LockStoreError);
  });

  it('is waited for beyond a ttl, or until the signal aborts', async () => {
    const { a } = await fleet({ ttl: 300 });
    const heal = a.link.refuse('write');
    const signal = AbortSignal.timeout(600);
    const patient = a.once('k', () => 'done');
    expect(await errorOf(a.once('j', never, { signal }))).toBe(signal.reason);
    heal();
    expect(await patient).toBe('done');
  });

  it('costs forget nothing if that is over soon', async () => {
    const { a } = await fleet();
    await a.once('k', () => 1);
    let requests = 0;
    a.link.intercept = (_kind, carryOut) =>
      requests++ % 2 === 0 ? carryOut().then(() => Promise.reject(new Error('cut'))) : carryOut();
    expect([await a.forget('k'), await a.once('k', () => 2)]).toEqual([true, 2]);
  });
});

it('does not overwrite a result that an abandoned read brings late', async () => {
  const { a, b } = await fleet();
  const { body, begun, finish } = slowBody<string>();
  const first = a.once('k', body);
  await begun;
  const queuedAlone = gate();
  b.link.intercept = async (kind, carryOut, [requests]) => {
    const answer = await carryOut();
    if (kind === 'read' && answer[0]?.value.includes('done')) await queuedAlone.opened;
    if (kind === 'send' && requests.some(({ ticket }: any) => ticket.limit === 1)) {
      queuedAlone.open();
      await setImmediate();
    }
    return answer;
  };
  const other = b.once('k', never, { wait: 1000 });
  await untilWaiting(a.locker, 'k', 1);
  finish('done');
  expect([await first, await other]).toEqual(['done', 'done']);
});

describe('a body that finishes after its lock was lost', () => {
  async function runRevoked(look: (lock: LockHandle) => unknown) {
    const { a, b } = await fleet();
    const body = async (lock: LockHandle) => {
      await a.locker.forceRelease('k');
      await look(lock);
      return 'first';
    };
    expect(await errorOf(a.once('k', body))).toMatchObject({ reason: 'revoked', result: 'first' });
    return b.once('k', () => 'second');
  }

  it('is recorded if it never looked', async () => {
    expect(await runRevoked(() => {})).toBe('first');
  });

  it.each(['held', 'signal'] as const)(
    'is not if it read %s, and so may have stopped',
    async (name) => {
      expect(await runRevoked((lock) => lock[name])).toBe('second');
    },
  );
});

describe('no second run begins', () => {
  it('when the body releases its lock', async () => {
    const { a, b } = await fleet();
    const { body, begun, finish } = slowBody<string>();
    const first = a.once('k', body);
    await (await begun).release();
    const other = b.once('k', never);
    await untilWaiting(b.locker, 'k', 1);
    finish('done');
    expect([await first, await other]).toEqual(['done', 'done']);
  });

  it('when the body outlasts maxHold', async () => {
    const { a, b } = await fleet();
    const { body, begun, finish } = slowBody<string>();
    const first = errorOf(a.once('k', body, { maxHold: 100 }));
    const lock = await begun;
    await expect.poll(() => Reflect.get(lock, 'loss')).toBeInstanceOf(LockLostError);
    const other = b.once('k', never);
    await untilWaiting(b.locker, 'k', 1);
    finish('done');
    expect(await first).toMatchObject({ reason: 'max-hold', result: 'done' });
    expect(await other).toBe('done');
  });

  it('until a body that maxHold aborts has stopped', async () => {
    const { a, b } = await fleet();
    await errorOf(
      a.once('k', ({ signal }) => event(signal, 'abort').then(() => 0), { maxHold: 100 }),
    );
    expect(await b.once('k', () => 'whole')).toBe('whole');
  });
});

describe('a once inside a once', () => {
  it('on the same key just runs, and only the outer one is recorded', async () => {
    const { a, b } = await fleet();
    const inner = vi.fn(() => 'inner');
    const twice = async () => [
      await a.once('k', inner),
      await a.once('k', inner, { fingerprint: 2 }),
    ];
    await errorOf(a.once('k', async () => (await twice(), Promise.reject('broken'))));
    expect(await a.once('k', twice, { fingerprint: 1 })).toEqual(['inner', 'inner']);
    expect(await b.once('k', never)).toEqual(['inner', 'inner']);
    expect(inner).toHaveBeenCalledTimes(4);
  });

  it('that the outer one does not await gets its result', async () => {
    const { a } = await fleet();
    let inner!: Promise<string>;
    await a.once('k', () => ((inner = a.once('k', never)), 'outer'));
    expect(await inner).toBe('outer');
  });

  it('is recorded if it has to take the lock anew, as the outer one has lost it', async () => {
    const { a, b } = await fleet({ ttl: 300 });
    const outer = async () => {
      const inner = a.once('k', () => 'inner', { reentrant: false });
      await a.locker.forceRelease('k');
      await inner;
      return await b.locker.inBackground(() => b.once('k', never));
    };
    expect(await errorOf(a.once('k', outer))).toMatchObject({ result: 'inner' });
  });

  it('that closes a cycle in one process is reported as a deadlock', async () => {
    const { a } = await fleet();
    const begun = { x: gate(), y: gate() };
    const cross = (own: 'x' | 'y', other: 'x' | 'y') =>
      a.once(own, async () => {
        begun[own].open();
        await begun[other].opened;
        return await a.once(other, () => 'inner');
      });
    const errors = await Promise.all([errorOf(cross('x', 'y')), errorOf(cross('y', 'x'))]);
    expect(errors).toContainEqual(expect.any(LockDeadlockError));
  });
});

it('refuses callers beyond 100,000 that wait, and takes new ones afterwards', async () => {
  const { a } = await fleet({ ttl: '10m' });
  const { body, begun, finish } = slowBody<number>();
  const first = a.once('k', body);
  await begun;
  const waiting = Array.from({ length: 100_000 }, () => a.once('k', never, { wait: Infinity }));
  expect(String(await errorOf(a.once('k', never)))).toContain('limit of 100000 waiting callers');
  finish(1);
  expect(new Set(await Promise.all([first, ...waiting]))).toEqual(new Set([1]));
  expect(await Promise.all([a.once('j', () => 2), a.once('j', never)])).toEqual([2, 2]);
});
