// During a deploy or a rollback, instances of the release and of this code share one store.
import { execFile } from 'node:child_process';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { promisify } from 'node:util';
import { afterAll, beforeAll, describe, expect, it, vi } from 'vitest';
import * as current from '../../lib/index.js';
import { Carts, expectCartsExclude } from './carts.js';
import {
  buildRelease,
  FIRST_RELEASE,
  hasHistory,
  type Package,
  RELEASE,
  SECOND_RELEASE,
} from './released.js';
import { type Locks, SharedStore, STORES, TTL } from './stores.js';

// The build, and six stores that start at once, take a while on a busy machine.
vi.setConfig({ hookTimeout: 300_000 });

/** Every kind of value that 0.2 keeps. */
const RESULT = {
  plain: ['é😀', 1.5, true, null, undefined, { nested: [] }],
  date: new Date(1e12),
  big: 2n ** 70n,
  map: new Map([[1, new Set(['a'])]]),
  pattern: /a+/gi,
  bytes: new Uint8Array([0, 128, 255]),
};
const KEEP = { keep: '1h' };

const neverRuns = () => expect.unreachable('The body ran again.');

let release: Package;
let secondRelease: Package;
let firstRelease: string;

const skipped = ![RELEASE, SECOND_RELEASE, FIRST_RELEASE].every((commit) => hasHistory(commit));
if (skipped) {
  it('works beside the release', ({ skip }) => {
    skip(`This checkout's history lacks a release's commit, so that cannot be built.`);
  });
}

describe.skipIf(skipped)('beside the release', () => {
  beforeAll(async () => {
    const built = await buildRelease();
    release = built.release;
    return built.remove;
  });

  beforeAll(async () => {
    const built = await buildRelease(FIRST_RELEASE);
    firstRelease = join(built.folder, 'dist/esm/index.js');
    return built.remove;
  });

  beforeAll(async () => {
    const built = await buildRelease(SECOND_RELEASE);
    secondRelease = built.release;
    return built.remove;
  });

  describe.concurrent.each(Object.entries(STORES))('on %s', (_, kind) => {
    const store = new SharedStore(kind);
    const ifRecords = it.runIf(kind.records);
    beforeAll(() => store.start());
    afterAll(() => store.stop());

    it('opens what 0.1 stored, waits for the lock that it left, and outgrows its token', async () => {
      const options = await store.newNamespace('first');
      const script = join(import.meta.dirname, 'die-holding.mjs');
      const args = [script, firstRelease, JSON.stringify(options), 'é/😀'];
      const { askedAt, token } = JSON.parse(
        (await promisify(execFile)(process.execPath, args)).stdout,
      );

      const now = await store.open(current, options);
      const lock = await now.acquire('é/😀');
      expect(Date.now() - askedAt).toBeGreaterThan(TTL * 0.9);
      expect(lock.fencingToken).toBeGreaterThan(BigInt(token));
      if (!kind.records) return;
      // That version had no records, so their place in the store has to be added.
      await now.once('job', () => RESULT, KEEP);
      expect(await now.once('job', neverRuns, KEEP)).toEqual(RESULT);
    });

    ifRecords('opens the results and reservations that 0.2 stored', async () => {
      const options = await store.newNamespace('second');
      const old = await store.open(secondRelease, options);
      await old.once('job', () => RESULT, KEEP);
      await expect(old.once('refused', () => NaN, KEEP)).rejects.toThrow('cannot be stored');
      const { id, fencingToken } = await old.reserve('doc', { for: '1m', note: 'é' });

      const now = await store.open(current, options);
      expect(await now.once('job', neverRuns, KEEP)).toEqual(RESULT);
      await expect(now.once('refused', neverRuns, KEEP)).rejects.toThrow('cannot be stored');
      expect(await now.resume(id)).toMatchObject({ key: 'doc', note: 'é', fencingToken });
    });

    describe.each(['upgrade', 'rollback'])('after the %s', (direction) => {
      let [old, now]: Locks[] = [];

      // Whichever comes first sets the store up in its own way.
      beforeAll(async () => {
        const options = await store.newNamespace(direction);
        if (direction === 'upgrade') old = await store.open(release, options);
        now = await store.open(current, options, [Carts]);
        old ??= await store.open(release, options);
      });

      it('never overlaps with it, and their tokens grow as one', () => takeTurns(old, now));

      it('excludes it from the keys that the items of a batch name', () =>
        expectCartsExclude(old, store.provider(now, Carts)));

      it('takes overlapping sets of keys beside it, with no deadlock and growing tokens', async () => {
        const sets = ['ab', 'bc', 'ca', 'abc', 'b', 'cd'].map((set) => set.split(''));
        const latest = new Map<string, bigint>();
        const inUse = new Set<string>();
        const callers = [old, now, now].flatMap((locks, first) =>
          [0, 1, 2].map(async (caller) => {
            for (let round = 0; round < 6; round++) {
              const keys = sets[(first + caller * 2 + round) % sets.length];
              await locks.withLock(keys, async (lock) => {
                for (const key of keys) {
                  expect(inUse.has(key)).toBe(false);
                  expect(lock.fencingTokenOf(key)).toBeGreaterThan(latest.get(key) ?? 0n);
                  latest.set(key, lock.fencingTokenOf(key));
                  inUse.add(key);
                }
                await sleep(1);
                for (const key of keys) inUse.delete(key);
              });
            }
          }),
        );
        await Promise.all(callers);
      });

      it('excludes it, shares with it, and each lists the locks of the other', async () => {
        await expectRespected(old, now, 'old:');
        await expectRespected(now, old, 'new:');
      });

      ifRecords('shares reservations with it, whichever made them', async () => {
        await Promise.all([
          expectReserved(old, now, 'doc:1'),
          expectReserved(now, old, 'doc:2', { owner: 'ann' }),
        ]);
      });

      ifRecords('takes no reservation for abandoned that it has made or extended', async () => {
        await old.reserve('made', { for: '1m' });
        const { id } = await now.reserve('extended', { for: '1m' });
        await (await old.resume(id))!.extend('2m');
        const waits = ['made', 'extended'].map((key) =>
          now.acquire(key, { wait: TTL }).catch(String),
        );
        for (const outcome of await Promise.all(waits)) expect(outcome).toMatch('LockBusyError');
      });

      ifRecords(
        "finds an owner's reservation after it has extended that, until it releases it",
        async () => {
          const reserve = async () => (await now.reserve('seat', { for: '1m', owner: 'ann' })).id;
          const resumed = (await old.resume(await reserve()))!;
          await resumed.extend('2m');
          expect(await reserve()).toBe(resumed.id);
          await resumed.release();
          expect(await reserve()).not.toBe(resumed.id);
        },
      );

      ifRecords('keeps it from every key of a set, whose id it cannot resume', async () => {
        const sets = [
          await now.reserve(['a:1', 'a:2'], { for: '1m', note: 'cart' }),
          await now.reserve(['b:1', 'b:2'], { for: '1m', note: 'cart', owner: 'ann' }),
        ];
        for (const { id } of sets) expect(await old.resume(id)).toBeNull();
        // Long enough for it to look for abandoned tickets, and to remove any.
        const keys = sets.flatMap((set) => set.keys);
        const waits = keys.map((key) => old.acquire(key, { wait: TTL }).catch(String));
        for (const outcome of await Promise.all(waits)) expect(outcome).toMatch('LockBusyError');
        expect((await old.inspect('a:2')).holders).toMatchObject([{ note: 'cart' }]);
        for (const { id } of sets) expect(await now.resume(id)).toMatchObject({ id });

        await old.forceRelease('a:1');
        expect(await now.resume(sets[0].id)).toBeNull();
        await old.withLock(['a:1', 'a:2'], () => {});
      });

      ifRecords('adds keys to one that it has reserved, and their runs take turns', async () => {
        const options = { for: '1m', owner: 'ann' };
        const first = await old.reserve('c:1', options);
        const both = await now.reserve(['c:1', 'c:2'], options);
        const second = await old.reserve('c:2', options);
        for (const part of [first, second]) {
          expect(both.fencingTokenOf(part.key)).toBe(part.fencingToken);
          await both.run(() => expect(part.run(neverRuns, { wait: 0 })).rejects.toThrow('is busy'));
        }
        await both.release();
        expect([await old.resume(first.id), await old.resume(second.id)]).toEqual([null, null]);
      });

      ifRecords('shares kept results with it, whichever ran the body', async () => {
        const marked = { ...KEEP, fingerprint: { total: 10 } };
        await Promise.all([
          expectKept([old, KEEP], [now, marked], 'job:1'),
          expectKept([now, marked], [old, KEEP], 'job:2'),
        ]);
      });

      ifRecords('gives it a plain copy of an instance, whatever the fingerprint', async () => {
        class Order {
          total = { toJSON: () => '9.99' };
        }
        await now.once('order', () => new Order(), { ...KEEP, fingerprint: 1 });
        expect(await old.once('order', neverRuns, KEEP)).toStrictEqual({ total: '9.99' });
      });

      it('tells it of a forced release, and is told by it', async () => {
        await Promise.all([expectTold(old, now, 'forced:1'), expectTold(now, old, 'forced:2')]);
      });
    });
  });
});

async function takeTurns(...versions: Locks[]) {
  const tokens: bigint[] = [];
  const turns = versions.map(() => 0);
  let count = 0;
  const caller = async (locks: Locks, index: number) => {
    while (turns.some((taken) => taken < 25)) {
      await locks.withLock('counter', async (lock) => {
        const seen = count;
        tokens.push(lock.fencingToken);
        await sleep(1);
        count = seen + 1;
      });
      turns[index]++;
      // A quorum does not order its processes, so leave the other a gap.
      await sleep(turns[index] % 5);
    }
  };
  await Promise.all([...versions.map(caller), ...versions.map(caller)]);
  expect(count).toBe(tokens.length);
  expect(tokens.filter((token, index) => index > 0 && token <= tokens[index - 1])).toEqual([]);
}

async function expectRespected(holder: Locks, other: Locks, prefix: string) {
  const [written, read] = [`${prefix}é/😀`, `${prefix}read`];
  const writer = await holder.acquire(written);
  const reader = await holder.acquire(read, { mode: 'shared' });
  expect(await other.list(prefix)).toMatchObject([
    { key: read, holders: [{ mode: 'shared', pid: process.pid }] },
    { key: written, holders: [{ mode: 'exclusive', fencingToken: writer.fencingToken }] },
  ]);
  expect(await other.tryAcquire(written, { mode: 'shared' })).toBeNull();
  expect(await other.tryAcquire(read)).toBeNull();
  await other.withLock(read, () => expect(reader.held).toBe(true), { mode: 'shared' });

  const next = other.withLock(written, (lock) => [writer.held, lock.fencingToken] as const);
  await sleep(20);
  await Promise.all([writer.release(), reader.release()]);
  const [overlapped, token] = await next;
  expect(overlapped).toBe(false);
  expect(token).toBeGreaterThan(writer.fencingToken);
}

async function expectTold(holder: Locks, other: Locks, key: string) {
  const lock = await holder.acquire(key);
  lock.signal.addEventListener('abort', () => void lock.release());
  expect(await other.forceRelease(key)).toBe(true);
  expect(await other.withLock(key, () => lock.held)).toBe(false);
  expect(lock.signal.reason).toMatchObject({ reason: 'revoked' });
}

async function expectReserved(maker: Locks, other: Locks, key: string, options = {}) {
  const note = { user: 'é😀' };
  const made = await maker.reserve(key, { for: '1h', label: 'edit', note, ...options });
  expect(await other.tryAcquire(key, { mode: 'shared' })).toBeNull();
  const next = other.acquire(key);
  // Joining the key's queue rewrites it, which has to leave the reservation whole.
  while ((await maker.inspect(key)).waiters.length === 0) await sleep(10);
  expect((await other.inspect(key)).holders).toMatchObject([{ label: 'edit', note }]);

  const resumed = (await other.resume(made.id))!;
  const { fencingToken, expiresAt } = made;
  expect(resumed).toMatchObject({ key, note, fencingToken, expiresAt });
  await resumed.run(() => resumed.extend('2h'));
  expect((await maker.resume(made.id))!.expiresAt).toEqual(resumed.expiresAt);
  await made.run(async (lock) => {
    expect(lock.fencingToken).toBe(fencingToken);
    await expect(resumed.run(neverRuns, { wait: 0 })).rejects.toThrow('is busy');
  });

  await resumed.run(() => resumed.release());
  expect((await next).fencingToken).toBeGreaterThan(fencingToken);
  expect(await maker.resume(made.id)).toBeNull();
  await expect(made.run(() => {})).rejects.toMatchObject({ reason: 'ended' });

  const start = performance.now();
  await maker.reserve(`${key}:brief`, { for: 500 });
  expect(await other.withLock(`${key}:brief`, () => performance.now() - start)).toBeGreaterThan(
    498,
  );
}

type OnceCaller = [Locks, current.OnceOptions];

async function expectKept([runner, own]: OnceCaller, [other, others]: OnceCaller, key: string) {
  let waiting: Promise<unknown> | undefined;
  const body = async () => {
    waiting = other.detached(() => other.once(key, neverRuns, others));
    while ((await runner.inspect(key)).waiters.length === 0) await sleep(10);
    return RESULT;
  };
  await runner.once(key, body, own);
  expect(await waiting).toEqual(RESULT);
  expect(await other.once(key, neverRuns, others)).toEqual(RESULT);

  expect(await other.forget(key)).toBe(true);
  expect(await runner.once(key, () => 'again', own)).toBe('again');
}
