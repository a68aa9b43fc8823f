import { randomUUID } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { Logger } from '@nestjs/common';
import { afterAll, beforeAll, describe, expect, it, vi } from 'vitest';
import { LockBusyError } from '../../lib/index.js';
import { forceRelease } from '../../lib/patterns/reservations/force-release.js';
import { resolveStore } from '../../lib/stores/resolve-store.js';
import type { Deployment } from '../servers/server-process.js';
import { PLAIN_STORES, TOPOLOGIES } from '../servers/topologies.js';
import { errorOf, fleet, type Instance, never } from './fixture.js';
import { ANN, endOf, heldKeys, seats, tokensOf } from './reservations/seats.js';

describe.each(['memory', ...PLAIN_STORES])('on %s', (name) => {
  let servers: Deployment | undefined;
  beforeAll(async () => void (servers = await TOPOLOGIES[name]?.()));
  afterAll(() => servers?.stop());

  const open = async () =>
    fleet({ namespace: randomUUID() }, await resolveStore(servers?.url ?? 'memory://'));

  it('a stampede runs its body once, and again after forget', async () => {
    const { a, b, c } = await open();
    const body = vi.fn(() => sleep(20, { at: new Date(), text: '€'.repeat(80_000) }));
    const calls = [a, b, c].flatMap(({ once }) =>
      Array.from({ length: 10 }, () => once('k', body)),
    );
    const results = await Promise.all(calls);
    expect(results).toEqual(results.map(() => results[0]));
    expect(await c.once('k', body)).toEqual(results[0]);
    expect(body).toHaveBeenCalledOnce();
    expect([await b.forget('k'), await a.once('k', () => 'again')]).toEqual([true, 'again']);
  });

  it('20 callers share a list of 5,000 products', async () => {
    const { a, b } = await open();
    const products = Array.from({ length: 5000 }, (_, id) => ({
      id,
      name: `Product number ${id}`,
      price: id + 0.99,
      description: `A fine product, of which this is the description, with the number ${id}`,
    }));
    const body = vi.fn(() => products);
    const lists = await Promise.all(
      Array.from({ length: 20 }, (_, caller) => [a, b][caller % 2].once('k', body)),
    );
    expect(new Set(lists.map((list) => JSON.stringify(list)))).toEqual(
      new Set([JSON.stringify(products)]),
    );
    expect(body).toHaveBeenCalledOnce();
  });

  it('keeps results up to its limit, and refuses a larger one without running it again', async () => {
    const { a, b } = await open();
    const limit = name === 'zookeeper' ? 1_000_000 : 4_194_304;
    const text = 'x'.repeat(limit - 100);
    const keys = ['k', 'j', 'i'];
    await Promise.all(keys.map((key) => a.once(key, () => text)));
    const copies = await Promise.all(keys.map((key) => b.once(key, never)));
    expect(copies.map((copy) => copy === text)).toEqual([true, true, true]);

    vi.spyOn(Logger.prototype, 'error').mockImplementationOnce(() => {});
    await a.once('larger', () => 'x'.repeat(limit + 1));
    expect(String(await errorOf(b.once('larger', never)))).toContain(`limit of ${limit} bytes`);
  });

  it('a reservation outlives its instance, and is used and ended on others', async () => {
    const { a, b, c } = await open();
    const { id, fencingToken, expiresAt } = await a.reserve('k', { note: { user: 'ada' } });
    await a.locker.close();
    const busy = await errorOf(b.locker.acquire('k', b.locker.settings({ wait: 0 })));
    expect(busy).toBeInstanceOf(LockBusyError);

    const handles = [(await b.resume(id))!, (await c.resume(id))!];
    expect(handles[0]).toMatchObject({ key: 'k', fencingToken, expiresAt, note: { user: 'ada' } });
    let count = 0;
    const increment = async (lock: { fencingToken: bigint }) => {
      count = await sleep(2, count + 1);
      return lock.fencingToken;
    };
    const tokens = await Promise.all([...handles, ...handles].map((one) => one.run(increment)));
    expect([count, new Set(tokens)]).toEqual([4, new Set([fencingToken])]);

    await handles[0].extend('1h');
    expect(Number((await c.resume(id))!.expiresAt) - Number(expiresAt)).toBeGreaterThan(2_000_000);
    const next = b.locker.withLock('k', (lock) => lock.fencingToken);
    await handles[1].release();
    expect(await next).toBeGreaterThan(fencingToken);
    expect([await b.resume(id), await b.locker.list()]).toEqual([null, []]);
  });

  it('a reservation ends in time, or by force', async () => {
    const { a, b } = await open();
    const [short, long] = [await a.reserve('k', { for: 100 }), await a.reserve('j')];
    expect(await forceRelease(b.locker, 'j')).toBe(true);
    expect([await b.isFree('j'), await b.resume(long.id)]).toEqual([true, null]);
    await expect.poll(() => b.isFree('k'), { timeout: 5000 }).toBe(true);
    expect(await b.resume(short.id)).toBeNull();
  });

  it('several keys are one reservation of up to 100, which other instances run, extend and release', async () => {
    const { a, b, c } = await open();
    const keys = seats(100).toReversed();
    const made = await a.reserve(keys, { label: 'cart', note: [1] });
    await a.locker.close();
    const resumed = (await b.resume(made.id))!;
    const { id, fencingToken, expiresAt } = made;
    expect(resumed).toMatchObject({ id, keys, key: 'seat:99', fencingToken, expiresAt, note: [1] });
    expect((await c.locker.inspect('seat:7')).holders).toMatchObject([
      { label: 'cart', note: [1], fencingToken: made.fencingTokenOf('seat:7') },
    ]);
    expect(await resumed.run(tokensOf)).toEqual(tokensOf(made));

    await resumed.extend('1h');
    const extended = (await c.resume(id))!;
    expect(Number(extended.expiresAt) - Number(expiresAt)).toBeGreaterThan(2_000_000);
    expect(await endOf(c, 'seat:7')).toBeGreaterThanOrEqual(Number(extended.expiresAt));
    await extended.release();
    expect([await b.resume(id), await heldKeys(b)]).toEqual([null, []]);
  });

  it('several keys go whole to one buyer after another, in whatever order they name them', async () => {
    const { a, b, c } = await open();
    let buyers = 0;
    const buy = async ({ reserve }: Instance, keys: string[], owner?: string) => {
      const reservation = await reserve(keys, { owner, wait: '20s' });
      expect(++buyers).toBe(1);
      await reservation.run(async () => (await reservation.release(), buyers--));
    };
    await Promise.all([
      buy(a, ['x', 'y', 'z']),
      buy(b, ['z', 'y', 'x'], 'ann'),
      buy(c, ['y', 'x'], 'bob'),
      buy(a, ['z', 'y']),
    ]);
    expect(await heldKeys(a)).toEqual([]);
  });

  it('a buyer who cannot add a key keeps hers as they were, and extends them when she can', async () => {
    const { a, b } = await open();
    const [two, taken] = [await a.reserve(['x', 'y'], ANN), await a.reserve('z')];
    const ends = await endOf(a, 'x');
    const more = () => b.reserve(['w', 'x', 'y', 'z'], { ...ANN, for: '1h', wait: 0 });
    expect(await errorOf(more())).toMatchObject({ name: 'LockBusyError', key: 'z' });
    expect([await b.isFree('w'), await endOf(b, 'x')]).toEqual([true, ends]);
    expect(await b.resume(two.id)).toMatchObject({ expiresAt: two.expiresAt });

    await taken.release();
    const four = await more();
    expect(tokensOf(four).slice(1, 3)).toEqual(tokensOf(two));
    expect(await endOf(b, 'x')).toBeGreaterThanOrEqual(Number(four.expiresAt));
    await four.release();
    expect([await a.resume(two.id), await heldKeys(b)]).toEqual([null, []]);
  });
});
