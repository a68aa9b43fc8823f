import assert from 'node:assert/strict';
import { once } from 'node:events';
import { setImmediate as tick, setTimeout as sleep } from 'node:timers/promises';
import { LockBusyError, LockLostError } from '../base/errors.js';
import { now } from '../base/time.js';
import type { Locker } from '../core/locker.js';
import { type ContractFixture, untilEmpty } from './contract-fixture.js';

export type ContractCases = Record<string, (fixture: ContractFixture) => Promise<void>>;

/** Keys that some store would merge, split, expand or refuse if it took them for more than text. */
const AWKWARD_KEYS = [
  ['a', 'A', 'á', 'a\u0301', 'a ', ' a', '😀', '😁', 'a\0', 'a\nb', 'a/b', 'a%2Fb', '.', '..'],
  ['{x}y', 'a}b{', '{}', '*', '[a]', 'a\\', '%', '_', "'; DROP TABLE locks; --", '"', '?', '$1'],
  ['__proto__', '0', 'k'.repeat(1024), `${'k'.repeat(1023)}j`, '€'.repeat(341)],
].flat();

export function assertBusy(locker: Locker, key: string, mode?: 'shared'): Promise<void> {
  return assert.rejects(locker.acquire(key, locker.settings({ wait: 0, mode })), LockBusyError);
}

export const exclusionCases: ContractCases = {
  async 'makes one ticket and one token of a request that comes twice'(fixture) {
    const client = await fixture.raw();
    const first = await client.send('queue', 1, 'k');
    assert.equal(first.state, 'granted');
    assert.deepEqual(await client.send('queue', 1, 'k'), first);
    assert.deepEqual(await client.send('renew', 1, 'k'), first);
    assert.equal((await client.connection.inspect('k')).length, 1);
    assert.equal((await client.send('remove', 1, 'k')).state, 'removed');
    assert.deepEqual(await client.connection.inspect('k'), []);
  },

  async 'leaves no ticket behind an answer of busy, and never gives it for a free key'(fixture) {
    const { connection, ticket } = await fixture.raw();
    const ask = async (serial: number): Promise<string | undefined> => {
      const request = { action: 'queue', ticket: ticket(serial, 'k'), ifFree: true } as const;
      return (await connection.send([request]))[0]?.state;
    };
    assert.deepEqual([await ask(1), await ask(1)], ['granted', 'granted']);
    const state = await ask(2);
    assert.ok(state === 'busy' || state === 'waiting');
    assert.equal((await connection.inspect('k')).length, state === 'busy' ? 1 : 2);
  },

  async 'never brings a ticket back by renewing it'(fixture) {
    const client = await fixture.raw();
    await client.send('queue', 1, 'k');
    await client.send('remove', 1, 'k');
    assert.equal((await client.send('renew', 1, 'k')).state, 'gone');
    assert.deepEqual(await client.connection.inspect('k'), []);
  },

  async 'lets only the owner renew or remove a ticket'(fixture) {
    const [owner, other] = [await fixture.raw(), await fixture.raw()];
    const granted = await owner.send('queue', 1, 'k');
    assert.equal((await other.send('renew', 1, 'k')).state, 'gone');
    await other.send('remove', 1, 'k');
    assert.deepEqual(await owner.send('renew', 1, 'k'), granted);
  },

  async 'loses no update, and hands out growing tokens, across instances'(fixture) {
    const instances = await fixture.instances();
    let counter = 0;
    let lastToken = -1n;
    const increment = (locker: Locker): Promise<void> =>
      locker.withLock('counter', async ({ fencingToken }) => {
        assert.ok(fencingToken > lastToken && fencingToken < 2n ** 63n);
        lastToken = fencingToken;
        const seen = counter;
        await (seen % 10 === 0 ? sleep(2) : tick());
        counter = seen + 1;
      });
    await Promise.all(Array.from({ length: 300 }, (_, index) => increment(instances[index % 3]!)));
    assert.equal(counter, 300);
    await untilEmpty(instances[0]);
  },

  async 'keeps tokens growing after a key has left the store'(fixture) {
    const instances = await fixture.instances();
    let last = -1n;
    for (const locker of [...instances, ...instances]) {
      const token = await locker.withLock('k', (lock) => lock.fencingToken);
      assert.ok(token > last);
      last = token;
      await untilEmpty(locker);
    }
  },

  async 'frees a key by the time its release resolves'(fixture) {
    const [a, b] = await fixture.instances();
    const lock = await a.acquire('k');
    await assertBusy(b, 'k');
    await lock.release();
    assert.ok((await b.acquire('k', b.settings({ wait: 0 }))).held);
  },

  async 'compares keys exactly, and takes them as text'(fixture) {
    const [a, b] = await fixture.instances();
    const locks = await Promise.all(
      AWKWARD_KEYS.map((key) => a.acquire(key, a.settings({ wait: 0 }))),
    );
    await Promise.all(AWKWARD_KEYS.map((key) => assertBusy(b, key)));
    for (const prefix of ['', 'a', 'a/', '*', '[', '%', '_', 'a\\', '.', '€', 'none']) {
      const listed = (await b.list(prefix)).map(({ key }) => key);
      assert.deepEqual(listed, AWKWARD_KEYS.filter((key) => key.startsWith(prefix)).sort());
    }
    await Promise.all(locks.map((lock) => lock.release()));
    await untilEmpty(b);
  },

  async 'keeps namespaces apart'(fixture) {
    const a = await fixture.instance();
    const longer = await fixture.instance({ namespace: `${fixture.namespace}:x` });
    const upper = await fixture.instance({ namespace: fixture.namespace.toUpperCase() });
    await a.acquire(['k', 'x:k']);
    for (const other of [longer, upper]) {
      assert.deepEqual(await other.list(), []);
      assert.ok((await other.acquire('k', other.settings({ wait: 0 }))).held);
    }
  },

  async 'takes several keys in either order without a deadlock'(fixture) {
    const [a, b] = await fixture.instances();
    let inside = 0;
    const body = async (): Promise<void> => {
      assert.equal(++inside, 1);
      await sleep(1);
      inside--;
    };
    const calls = Array.from({ length: 10 }, () => [
      a.withLock(['x', 'y'], body),
      b.withLock(['y', 'x'], body),
    ]);
    await Promise.all(calls.flat());
    await untilEmpty(a);
  },

  async 'holds and lists a thousand keys at once'(fixture) {
    const [a, b] = await fixture.instances();
    const keys = Array.from({ length: 1000 }, (_, index) => `k${index}`);
    await a.withLock(keys, async () => assert.equal((await b.list()).length, 1000));
    await untilEmpty(b);
  },

  async 'leaves no ticket after a wait that ran out or was cancelled'(fixture) {
    const [a, b] = await fixture.instances();
    const lock = await a.acquire('z');
    await assert.rejects(b.acquire(['y', 'z'], b.settings({ wait: 50 })), LockBusyError);
    const controller = new AbortController();
    const cancelled = b.acquire('z', b.settings({ signal: controller.signal }));
    await sleep(20);
    controller.abort('enough');
    await assert.rejects(cancelled, (reason) => reason === 'enough');
    await lock.release();
    await untilEmpty(a);
  },

  async 'renews a lock, and a wait, for longer than the lease'(fixture) {
    const [a, b] = await fixture.instances(fixture.ttl);
    const lock = await a.acquire('k');
    const next = b.withLock('k', () => lock.held);
    await sleep(fixture.ttl * 1.5);
    assert.ok(lock.held);
    await lock.release();
    assert.equal(await next, false);
  },

  async 'clears a dead holder and twenty dead waiters in about one lease'(fixture) {
    const [dead, live] = [await fixture.raw(fixture.ttl), await fixture.instance(fixture)];
    await Promise.all(Array.from({ length: 21 }, (_, serial) => dead.send('queue', serial, 'k')));
    await dead.connection.close();
    const start = now();
    await live.withLock('k', () => assert.ok(now() - start < fixture.ttl * 2));
    await untilEmpty(live);
  },

  async 'tells a holder of a forced release before anyone else enters'(fixture) {
    const [a, b, operator] = await fixture.instances(fixture.ttl);
    assert.equal(await operator.forceRelease('k'), false);
    const lock = await a.acquire('k');
    const told = once(lock.signal, 'abort');
    const next = b.withLock('k', () => lock.signal.aborted);
    assert.equal(await operator.forceRelease('k'), true);
    await told;
    assert.ok(lock.signal.reason instanceof LockLostError);
    assert.equal(lock.signal.reason.reason, 'revoked');
    // The holder never lets go, so its lease has to run out.
    assert.equal(await next, true);
  },

  async 'shows who holds a key'(fixture) {
    const [a, b] = await fixture.instances();
    const lock = await a.acquire('k');
    const { holders, waiters } = await b.inspect('k');
    assert.deepEqual(waiters, []);
    assert.deepEqual(
      holders.map(({ pid, mode, fencingToken }) => ({ pid, mode, fencingToken })),
      [{ pid: process.pid, mode: 'exclusive', fencingToken: lock.fencingToken }],
    );
    assert.ok(Math.abs(Date.now() - Number(holders[0]?.since)) < 600_000);
  },

  async 'lets readers in together and keeps a writer out'(fixture) {
    const [a, b, c] = await fixture.instances();
    const readers = await Promise.all(
      [a, a, b].map((locker) => locker.acquire('k', locker.settings({ mode: 'shared' }))),
    );
    await assertBusy(c, 'k');
    await Promise.all(readers.map((reader) => reader.release()));
    await c.withLock('k', () => assertBusy(a, 'k', 'shared'));
  },

  async 'lets the share of a dead reader expire while another keeps renewing'(fixture) {
    const dead = await fixture.raw(fixture.ttl);
    const [a, b] = await fixture.instances(fixture.ttl);
    await dead.send('queue', 1, 'k', Infinity);
    const reader = await a.acquire('k', a.settings({ mode: 'shared' }));
    await dead.connection.close();
    await sleep(fixture.ttl * 1.5);
    assert.ok(reader.held);
    await reader.release();
    assert.ok((await b.acquire('k', b.settings({ wait: 0 }))).held);
  },
};
