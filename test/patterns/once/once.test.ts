import { setTimeout as sleep } from 'node:timers/promises';
import { describe, expect, it, vi } from 'vitest';
import { follow } from '../../../lib/core/transactions/follow.js';
import {
  LockBusyError,
  LockKeyError,
  LockLostError,
  LockStoreError,
  MemoryStore,
} from '../../../lib/index.js';
import { entryName } from '../../../lib/patterns/once/entry.js';
import { Once } from '../../../lib/patterns/once/once.js';
import { untilEmpty, untilWaiting } from '../../../lib/testing/contract-fixture.js';
import { gate } from '../../core/fixture.js';
import { errorOf, fleet, inTransaction, never, openPatterns, slowBody } from '../fixture.js';

const times = <T>(count: number, make: () => T) => Array.from({ length: count }, make);

describe('a result', () => {
  it('costs the callers of one moment a single read, and each gets a copy', async () => {
    const { a, b } = await fleet();
    await a.once('k', () => ({ list: [1] }));
    const copies = await Promise.all(times(200, () => b.once<{ list: number[] }>('k', never)));
    expect(b.link.requests).toEqual([{ kind: 'read', args: [[expect.any(String)]] }]);
    copies[0].list.push(2);
    expect(copies[1]).toEqual({ list: [1] });
  });

  it('wakes all instances together, with one ticket each however many wait', async () => {
    const { a, b, c } = await fleet();
    const { body, begun, finish } = slowBody<string>();
    const first = a.once('k', body);
    await begun;
    const rest = [a, b, c].flatMap(({ once }) => times(300, () => once('k', never)));
    await untilWaiting(a.locker, 'k', 2);
    expect((await a.locker.inspect('k')).waiters).toMatchObject(
      times(2, () => ({ mode: 'shared' })),
    );
    finish('done');
    expect(new Set(await Promise.all([first, ...rest]))).toEqual(new Set(['done']));
    expect(b.link.argsOf('read')).toHaveLength(2);
    expect(b.link.argsOf('write')).toEqual([]);
    await untilEmpty(a.locker);
  });

  it('shows in inspect while it is kept', async () => {
    const { a, b } = await fleet();
    const isKept = async () => (await new Once(b.locker).inspect('k')).resultKept;
    expect([await a.once('k', isKept), await isKept()]).toEqual([undefined, true]);
  });

  it('is run again once it has expired or was forgotten', async () => {
    const { a, b } = await fleet();
    await a.once('k', () => 1, { keep: 20 });
    await expect.poll(() => b.once('k', () => 2)).toBe(2);
    expect([await a.forget('k'), await a.forget('k')]).toEqual([true, false]);
    expect(await b.once('k', () => 3)).toBe(3);
  });

  it('is not kept, nor given to later callers, if it was forgotten while the body ran', async () => {
    const { a, b } = await fleet();
    const { body, begun, finish } = slowBody<string>();
    const first = a.once('k', body);
    await begun;
    await b.forget('k');
    const later = a.once('k', () => 'fresh');
    finish('stale');
    expect([await first, await later, await b.once('k', never)]).toEqual([
      'stale',
      'fresh',
      'fresh',
    ]);
  });

  it('is not given to a caller that came after it was forgotten, however late the answer', async () => {
    const { a, b } = await fleet();
    const [written, answered] = [gate(), gate()];
    a.link.intercept = async (kind, carryOut, [changes]) => {
      const answer = await carryOut();
      if (kind !== 'write' || !changes[0].value.includes('stale')) return answer;
      written.open();
      return answered.opened.then(() => answer);
    };
    const first = a.once('k', () => 'stale');
    await written.opened;
    await b.forget('k');
    const later = a.once('k', () => 'fresh');
    await expect.poll(() => a.link.argsOf('read').length).toBe(2);
    answered.open();
    expect([await first, await later]).toEqual(['stale', 'fresh']);
  });

  it('is shared only among callers that overlap when keep is 0', async () => {
    const { a, b } = await fleet();
    for (const round of [1, 2]) {
      const { body, begun, finish } = slowBody<number>();
      const first = a.once('k', body, { keep: 0 });
      await begun;
      const rest = [a, b, b].map(({ once }) => once('k', never, { keep: 0 }));
      await untilWaiting(a.locker, 'k', 1);
      finish(round);
      expect(await Promise.all([first, ...rest])).toEqual(times(4, () => round));
    }
    const lock = await a.locker.acquire('k');
    const late = b.once('k', () => 3, { keep: 0 });
    await untilWaiting(a.locker, 'k', 1);
    await lock.release();
    expect(await late).toBe(3);
  });
});

describe('a key', () => {
  it.each([
    'order:undefined',
    'undefined:7',
    'order-undefined_7',
    'order:[object Object]',
    'order:[object Promise]:7',
    'order:null',
    'order:NaN:7',
  ])('that shows a missing value is refused: %s', async (key) => {
    const { a } = await fleet();
    expect(await errorOf(a.once(key, never))).toBeInstanceOf(LockKeyError);
    expect(a.link.requests).toEqual([]);
  });

  it.each(['order:undefinedness', 'user:ada.null@example.com', 'feed:', 'baNaNa'])(
    'that only looks like one is taken: %s',
    async (key) => {
      const { a } = await fleet();
      expect(await a.once(key, () => 1)).toBe(1);
    },
  );
});

describe('a call after many first runs', () => {
  async function afterFirstRuns() {
    const { a, b } = await fleet();
    await b.once('kept', () => 'old');
    for (let key = 0; key < 8; key++) await a.once(`k${key}`, () => key);
    a.link.requests.length = 0;
    return { a, b };
  }

  it('makes no read, until a call finds a result', async () => {
    const { a } = await afterFirstRuns();
    expect(await a.once('new', () => 'new')).toBe('new');
    expect(a.link.requests.map(({ kind }) => kind)).toEqual(['send', 'write', 'write', 'send']);
    expect(await Promise.all(times(3, () => a.once('kept', never)))).toEqual(times(3, () => 'old'));
    a.link.requests.length = 0;
    await a.once('kept', never);
    expect(a.link.requests.map(({ kind }) => kind)).toEqual(['read']);
  });

  it('gets a kept result while another holds the key', async () => {
    const { a, b } = await afterFirstRuns();
    await b.locker.acquire('kept');
    expect(await a.once('kept', never)).toBe('old');
  });

  it.each(['send', 'write'] as const)('gets a kept result while each %s fails', async (kind) => {
    const { a } = await afterFirstRuns();
    a.link.refuse(kind);
    expect(await a.once('kept', never)).toBe('old');
  });
});

describe('a failure', () => {
  it('goes to its own caller only, and the next caller runs the body', async () => {
    const { a, b } = await fleet();
    const { body, begun, finish } = slowBody<string>();
    const first = errorOf(a.once('k', body));
    await begun;
    const second = vi.fn(() => 'second');
    const rest = [a, a, b, b].map(({ once }) => once('k', second));
    await untilWaiting(a.locker, 'k', 1);
    finish(Promise.reject('broken'));
    expect([await first, await Promise.all(rest)]).toEqual(['broken', times(4, () => 'second')]);
    expect(second).toHaveBeenCalledOnce();
  });

  it('leaves no record', async () => {
    const { a } = await fleet();
    await errorOf(a.once('k', () => Promise.reject('broken')));
    expect(await a.locker.records('test').read(entryName('k'))).toBeUndefined();
  });

  it('of the store is ridden out, also where only the answers are lost', async () => {
    const { a, b } = await fleet();
    let requests = 0;
    a.link.intercept = async (kind, carryOut) => {
      const answer = await carryOut();
      if (kind !== 'send' && requests++ % 2 === 0) throw new Error('reset');
      return answer;
    };
    const body = vi.fn(() => 'done');
    expect([await a.once('k', body), await b.once('k', never)]).toEqual(['done', 'done']);
    expect(body).toHaveBeenCalledOnce();
  });

  it('of the store that lasts is reported as such, and nothing runs', async () => {
    const { a } = await fleet();
    a.link.intercept = () => Promise.reject(new Error('refused'));
    const errors = await Promise.all(times(2, () => errorOf(a.once('k', never, { wait: 30 }))));
    expect(errors).toEqual(times(2, () => expect.any(LockStoreError)));
  });
});

describe('a holder that lost its lock', () => {
  it('is taken over, and its late write changes nothing', async () => {
    const store = new MemoryStore();
    const [a, b] = [
      await openPatterns(store, { ttl: 300 }),
      await openPatterns(store, { ttl: 300 }),
    ];
    const [cutOff, healed] = [gate(), gate()];
    const delayed: Promise<unknown>[] = [];
    const first = a.once('k', () => {
      a.link.intercept = (_kind, carryOut) => {
        cutOff.open();
        delayed.push(healed.opened.then(carryOut));
        return delayed.at(-1)!;
      };
      return 'old';
    });
    const outcome = errorOf(first);
    await cutOff.opened;
    const second = async () => {
      healed.open();
      await Promise.all(delayed);
      return 'new';
    };
    expect(await b.once('k', second)).toBe('new');
    expect(await outcome).toBeInstanceOf(LockLostError);
    expect(await a.once('k', never)).toBe('new');
  });
});

describe('a caller that waits', () => {
  it('keeps its own deadline and signal', async () => {
    const { a, b } = await fleet();
    const { body, begun, finish } = slowBody<string>();
    const first = a.once('k', body);
    await begun;
    const controller = new AbortController();
    const { signal } = controller;
    const left = [a, b].map(({ once }) => errorOf(once('k', never, { signal })));
    const late = [0, 20].flatMap((wait) => [a, b].map(({ once }) => once('k', never, { wait })));
    const patient = b.once('k', never);
    expect(await Promise.all(late.map(errorOf))).toEqual(times(4, () => expect.any(LockBusyError)));
    controller.abort('left');
    expect(await Promise.all(left)).toEqual(['left', 'left']);
    finish('done');
    expect([await first, await patient]).toEqual(['done', 'done']);
  });

  it('enters a lock that it holds itself, though others of its process wait for that', async () => {
    const { a } = await fleet();
    let other!: Promise<string>;
    const inner = await a.locker.withLock('k', async () => {
      other = a.locker.inBackground(() => a.once('k', never));
      await expect.poll(() => a.link.argsOf('read').length).toBe(1);
      return await a.once('k', async () => await a.locker.withLock('k', () => 'inner'));
    });
    expect([inner, await other]).toEqual(['inner', 'inner']);
  });

  it('runs the body after an ordinary holder of the key', async () => {
    const { a, b } = await fleet();
    const lock = await a.locker.acquire('k');
    const call = b.once('k', () => lock.held);
    await untilWaiting(a.locker, 'k', 1);
    await lock.release();
    expect(await call).toBe(false);
  });
});

describe('a run inside a transaction', () => {
  it('counts from the commit, and the key is held until that is recorded', async () => {
    const { a, b } = await fleet();
    let other!: Promise<string>;
    await inTransaction(async () => {
      expect([await a.once('k', () => 'done'), await a.once('k', never)]).toEqual(['done', 'done']);
      other = b.locker.inBackground(() => b.once('k', never));
      await untilWaiting(b.locker, 'k', 1);
      a.link.intercept = async (kind, carryOut) => {
        if (kind === 'write') await sleep(30);
        return carryOut();
      };
    });
    expect(await other).toBe('done');
  });

  it('is shared with a call in it that began while the body ran', async () => {
    const { a } = await fleet();
    const { body, begun, finish } = slowBody<string>();
    const results = await inTransaction(async () => {
      const first = a.once('k', body);
      await begun;
      const second = a.once('k', never);
      await expect.poll(() => a.link.argsOf('read').length).toBe(2);
      finish('done');
      return await Promise.all([first, second]);
    });
    expect(results).toEqual(['done', 'done']);
  });

  it('does not count after a rollback', async () => {
    const { a, b } = await fleet();
    await errorOf(
      inTransaction(() => a.once('k', () => 'undone').then(() => Promise.reject('no'))),
    );
    expect(await b.once('k', () => 'again')).toBe('again');
  });

  it.each([
    ['counts', 'commits', () => Promise.resolve(), 'first'],
    ['does not count', 'rolls back', () => Promise.reject('no'), 'again'],
  ])('%s if that %s while the body runs', async (_counts, _ends, end, expected) => {
    const { a, b } = await fleet();
    const { body, begun, finish } = slowBody<string>();
    let first!: Promise<string>;
    await errorOf(inTransaction(() => ((first = a.once('k', body)), begun.then(end))));
    const mayWrite = gate();
    a.link.intercept = (kind, carryOut) =>
      kind === 'write' ? mayWrite.opened.then(carryOut) : carryOut();
    finish('first');
    await first;
    const other = b.once('k', () => 'again');
    await untilWaiting(b.locker, 'k', 1);
    mayWrite.open();
    expect(await other).toBe(expected);
  });

  it('can be forgotten in it', async () => {
    const { a, b } = await fleet();
    await inTransaction(async () => {
      await a.once('k', () => 1);
      await a.forget('k');
      await a.once('k', () => 2);
    });
    expect(await b.once('k', never)).toBe(2);
  });
});

it('stores the result of a body that outlasts its savepoint and its transaction', async () => {
  const { a, b } = await fleet();
  const newHandle = (): any => ({ transaction: async (work: any) => work(newHandle()) });
  const database = newHandle();
  follow(database, 'transaction');
  const { body, begun, finish } = slowBody<string>();
  let first!: Promise<string>;
  await database.transaction((outer: any) =>
    outer.transaction(() => ((first = a.once('k', body)), begun)),
  );
  finish('done');
  await first;
  expect(await b.once('k', never, { wait: 3000 })).toBe('done');
});
