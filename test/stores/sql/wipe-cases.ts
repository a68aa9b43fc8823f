import { setTimeout as sleep } from 'node:timers/promises';
import { expect, it } from 'vitest';
import { now } from '../../../lib/base/time.js';
import { openInstance } from '../../support/instance.js';
import { type Database, ownTable } from './support.js';

/** A table that loses its rows, or goes altogether, under instances that hold locks. */
export function wipeCases(database: Database) {
  const { Store, server, query } = database;
  const paused = { state: 'paused', pause: { reason: 'wipe' } };

  it.each(['TRUNCATE', 'DROP'])('pauses old and new instances after %s', async (verb) => {
    for (const isNew of [false, true]) {
      const { table, raw } = ownTable(database);
      const [holder, old] = [await raw(), await raw()];
      await holder.send('queue', 1, 'k');
      await query(`${verb} TABLE ${table}`);
      const next = isNew ? await raw() : old;
      // A request that finds no table fails, and its repeat creates one.
      const ask = () => next.send('queue', 1, 'k');
      expect(await ask().catch(ask)).toMatchObject(paused);
      expect(await next.send('renew', 1, 'k')).toMatchObject(paused);
    }
  });

  it('lets the next holder in only when the lost one has been told', async () => {
    const { table, store } = ownTable(database);
    const options = { ttl: 1000 };
    const [a, b] = [await openInstance(store, options), await openInstance(store, options)];
    const lock = await a.acquire('k');
    const next = b.withLock('k', () => ({ overlap: lock.held, at: now() }));
    const wipedAt = now();
    await query(`TRUNCATE TABLE ${table}`);
    const { overlap, at } = await next;
    expect(overlap).toBe(false);
    expect(at - wipedAt).toBeGreaterThanOrEqual(1000);
  });

  it('lengthens the pause to the leases of an instance that learns of it late', async () => {
    const { table, raw } = ownTable(database);
    const [long, short] = [await raw(600_000), await raw(30_000)];
    await query(`TRUNCATE TABLE ${table}`);
    const remaining = async (serial: number) => {
      const status = await short.send('queue', serial, 'k');
      return status.state === 'paused' ? status.pause?.remaining : 0;
    };
    expect(await remaining(1)).toBeLessThan(30_100);
    await long.send('queue', 1, 'other');
    expect(await remaining(2)).toBeGreaterThan(500_000);
  });

  it('does not lengthen the pause for an instance that has asked for no lease', async () => {
    const { table, raw } = ownTable(database);
    const [earlier, short] = [await raw(600_000), await raw(30_000)];
    await query(`TRUNCATE TABLE ${table}`);
    // This one is first to see the wipe, and the earlier one learns of it from the marker.
    const first = await raw(600_000);
    expect(await short.send('queue', 1, 'k')).toMatchObject(paused);
    for (const { connection } of [earlier, first]) await connection.inspect('k');
    const status = await short.send('queue', 2, 'j');
    expect(status.state === 'paused' && status.pause?.remaining).toBeLessThan(30_100);
    // Its own callers wait for what instances like it may have held.
    const own = await first.send('queue', 1, 'i');
    expect(own.state === 'paused' && own.pause?.remaining).toBeGreaterThan(500_000);
  });

  it('pauses from when a marker was written, however long its writer took over it', async () => {
    const { table, raw } = ownTable(database);
    await raw(30_000);
    const hour = 3_600_000;
    const [{ queue }] = await query(`SELECT queue FROM ${table} WHERE queue LIKE '{"server"%'`);
    const marker = { ...JSON.parse(String(queue)), since: Date.now() - hour, loss: 'wipe' };
    await query(`UPDATE ${table} SET version = 1, queue = '${JSON.stringify(marker)}'
      WHERE queue LIKE '{"server"%'`);
    expect(await (await raw(30_000)).send('queue', 1, 'k')).toMatchObject(paused);
  });

  it('does not pause afresh for an instance that learns of a wipe long afterwards', async () => {
    const { table, raw } = ownTable(database);
    const [late, first] = [await raw(20_000), await raw(10_000)];
    await query(`TRUNCATE TABLE ${table}`);
    expect(await first.send('queue', 1, 'k')).toMatchObject(paused);
    await sleep(1000);
    const status = await late.send('queue', 1, 'j');
    expect(status.state === 'paused' && status.pause?.remaining).toBeLessThan(19_900);
  });

  it('pauses when an older marker comes back, as with a former primary', async () => {
    const { table, raw } = ownTable(database);
    const client = await raw();
    await query(`UPDATE ${table} SET version = 1, queue = replace(queue, '"since":1', '"since":')
      WHERE queue LIKE '{"server"%'`);
    const status = await client.send('queue', 1, 'k');
    expect(status).toMatchObject({ state: 'paused', pause: { reason: 'failover' } });
  });

  it('does not pause for a table that a migration made, or that version 0.1 left', async () => {
    const { table, raw } = ownTable(database);
    await query(Store.createTableSql(table));
    const queue = '{"floor":0,"issued":1,"tickets":[["old_1",1,"granted",1,0,60000,1]]}';
    await query(`INSERT INTO ${table} VALUES ('lock/held', 5, ${Date.now() * 1000}, '${queue}')`);
    const client = await raw();
    expect((await client.send('queue', 1, 'free')).state).toBe('granted');
    expect((await client.send('queue', 2, 'held')).state).toBe('waiting');
  });

  it("does not pause for a test's own table", async () => {
    const { table } = ownTable(database);
    const locks = await openInstance(new Store({ url: `${server.url}?throwaway=true`, table }));
    await query(`TRUNCATE TABLE ${table}`);
    expect((await locks.acquire('k', locks.settings({ wait: 0 }))).held).toBe(true);
  });
}
