import { afterAll, beforeAll, describe, expect, it } from 'vitest';
import { flashSale } from '../../build/sample-app/demo/flash-sale.js';
import { type Fleet, startProcesses } from '../../build/sample-app/demo/fleet.js';
import { MemoryStockRepository } from '../../build/sample-app/stock/memory-stock.repository.js';
import type { Deployment } from '../servers/server-process.js';
import { PLAIN_STORES, TOPOLOGIES } from '../servers/topologies.js';
import { runDemo } from './demo-command.js';
import { call } from './http.js';

const TTL = 2000;

class WatchedStock extends MemoryStockRepository {
  private readonly hooks = new Map<string, () => Promise<void>>();

  /** Runs `action` after the next read of a product, before the reader has the answer. */
  duringNextRead(id: string, action: () => unknown) {
    return new Promise((resolve) => this.hooks.set(id, async () => resolve(await action())));
  }

  override async read(id: string, token?: bigint) {
    const hook = this.hooks.get(id);
    this.hooks.delete(id);
    const result = await super.read(id, token);
    await hook?.();
    return result;
  }
}

describe.each(PLAIN_STORES)('three processes on %s', (name) => {
  const stock = new WatchedStock();
  let store: Deployment;
  let fleet: Fleet;

  beforeAll(async () => {
    store = await TOPOLOGIES[name]();
    fleet = await startProcesses({ stock, locks: { store: store.url, ttl: TTL } });
  });
  afterAll(async () => {
    for (const child of fleet?.processes ?? []) child.kill('SIGCONT');
    await fleet?.stop();
    await store?.stop();
  });

  const buy = (instance: number, id: string) =>
    call(`${fleet.urls[instance]}/products/${id}/decrement`, { quantity: 1 });
  const edit = (instance: number, id: string) =>
    call(`${fleet.urls[instance]}/products/${id}/edit`, {}, { 'x-user': 'ada' });
  const save = (instance: number, form: string) =>
    call(`${fleet.urls[instance]}/edits/${form}/save`, { quantity: 1 });

  it.each(['locked', 'batched', 'carts'] as const)(
    'sell exactly 100 items to 400 buyers, %s',
    async (route) => {
      const outcome = await flashSale(fleet.urls, { stock: 100, buyers: 400, route });

      expect(outcome).toMatchObject({ sold: 100, failed: 0 });
      expect((await stock.list()).at(-1)?.stock).toBe(0);
    },
  );

  it("place an order once for each buyer's Idempotency-Key, wherever it is sent", async () => {
    await stock.create({ id: 'mug', stock: 10 });
    const order = (instance: number, buyer: string, quantity = 1) =>
      call(
        `${fleet.urls[instance]}/orders`,
        { lines: [{ id: 'mug', quantity }] },
        { 'idempotency-key': 'first', 'x-buyer': buyer },
      );

    const replies = await Promise.all([0, 1, 2, 0, 1, 2].map((instance) => order(instance, 'ada')));
    expect((await order(1, 'bob')).body).toEqual([{ id: 'mug', stock: 8 }]);
    for (const reply of [...replies, await order(2, 'ada')]) {
      expect(reply).toEqual({ status: 201, body: [{ id: 'mug', stock: 9 }] });
    }
    expect((await order(0, 'ada', 2)).status).toBe(422);
    expect(await stock.read('mug')).toBe(8);
  });

  it('give a user one edit form on any instance, and save it once', async () => {
    await stock.create({ id: 'vase', stock: 5 });
    const forms = await Promise.all([0, 1].map((instance) => edit(instance, 'vase')));
    expect(forms[0].body.id).toBe(forms[1].body.id);

    const replies = await Promise.all(
      [1, 2, 1].map((instance) => save(instance, forms[0].body.id)),
    );
    expect(replies.map(({ status }) => status).sort((a, b) => a - b)).toEqual([200, 410, 410]);
    expect(await stock.read('vase')).toBe(4);
  });

  // These share no product and no victim, and two of them only wait for a lease to end.
  it.concurrent(
    'refuse the late write of a frozen holder, though the next one has only read',
    async () => {
      await stock.create({ id: 'last', stock: 1 });
      const [frozen] = fleet.processes;
      const late = buy(0, 'last');
      await stock.duringNextRead('last', () => frozen.kill('SIGSTOP'));

      const next = buy(1, 'last');
      await stock.duringNextRead('last', () => (frozen.kill('SIGCONT'), late));

      expect(await late).toMatchObject({
        status: 503,
        body: { message: expect.stringContaining('nothing changed') },
      });
      expect(await next).toEqual({ status: 200, body: { id: 'last', stock: 0 } });
    },
  );

  it.concurrent('go on selling after a holder is killed, and keep its edit forms', async () => {
    await stock.create({ id: 'orphan', stock: 1 });
    await stock.create({ id: 'kept', stock: 1 });
    const { body } = await edit(2, 'kept');
    const doomed = buy(2, 'orphan').catch(() => 'no answer');
    await stock.duringNextRead('orphan', () => fleet.processes[2].kill('SIGKILL'));

    expect(await buy(1, 'orphan')).toEqual({ status: 200, body: { id: 'orphan', stock: 0 } });
    expect(await doomed).toBe('no answer');
    expect(await save(1, body.id)).toEqual({
      status: 200,
      body: { id: 'kept', stock: 0 },
    });
  });

  it.concurrent('are what the demo runs, given the URL', async () => {
    const { status, stderr, locked, batched, carts, unlocked } = await runDemo(
      '--store',
      store.url,
    );

    expect([status, stderr]).toEqual([0, '']);
    for (const row of [locked, batched, carts]) expect(row.slice(0, 3)).toEqual([100, 100, 0]);
    expect(unlocked[2]).toBeGreaterThan(0);
  });
});
