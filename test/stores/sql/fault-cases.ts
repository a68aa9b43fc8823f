import { setTimeout as sleep } from 'node:timers/promises';
import { expect, it, onTestFinished, vi } from 'vitest';
import { LockBusyError, LockLostError } from '../../../lib/base/errors.js';
import type { TicketStatus } from '../../../lib/core/store/contract.js';
import { now } from '../../../lib/base/time.js';
import { freePort } from '../../servers/server-process.js';
import { openInstance } from '../../support/instance.js';
import {
  asUser,
  type Database,
  keyRows,
  outages,
  ownTable,
  proxyTo,
  uniqueName,
} from './support.js';

const GRANTED = Buffer.from('granted');
const tokenOf = (status: TicketStatus) => (status.state === 'granted' ? status.token : NaN);

/** Races, delays, crashes and what they leave behind. */
export function faultCases(database: Database) {
  const { Store, server, query, sessions } = database;
  const untilRows = (sql: string, count: number) =>
    // MariaDB refreshes its list of transactions only after 100 ms without a look at it.
    expect.poll(() => query(sql), { interval: 120 }).toHaveLength(count);

  it('grants one of 32 first-time callers, whatever their clocks say', async () => {
    const { store } = ownTable(database);
    const instances = [];
    while (instances.length < 32) instances.push(await openInstance(store, { ttl: 30_000 }));
    const race = (racers: typeof instances) =>
      Promise.allSettled(racers.map((locks) => locks.acquire('k', locks.settings({ wait: 0 }))));

    const first = await race(instances);
    const [holder] = (await instances[0].inspect('k')).holders;
    expect(Math.abs(Date.now() - Number(holder.since))).toBeLessThan(60_000);
    vi.useFakeTimers({ toFake: ['Date'], now: Date.now() + 180_000 });
    onTestFinished(() => void vi.useRealTimers());
    const results = [...first, ...(await race(instances.slice(0, 2)))];

    const refusals = results.flatMap((result) => ('reason' in result ? result.reason : []));
    expect(refusals).toEqual(Array(33).fill(expect.any(LockBusyError)));
    expect(instances.flatMap(outages)).toEqual([]);
  });

  it('keeps tokens growing when an insert stalls while another client comes and goes', async () => {
    const { table, raw } = ownTable(database);
    const [slow, quick] = [await raw(), await raw()];
    await database.slowDownInserts(table);
    const stalled = slow.send('queue', 777, 'k');
    await untilRows(sessions.sleeping, 1);
    const between = await quick.send('queue', 1, 'k');
    await quick.send('remove', 1, 'k');
    await stalled;

    // A database may also keep the other client from getting in between.
    const before = between.state === 'granted' ? between.token : 0;
    expect(tokenOf(await slow.send('renew', 777, 'k'))).toBeGreaterThan(before);
  });

  it('counts a lease from its write, however long ago the row was read', async () => {
    const { raw } = ownTable(database);
    const [holder, waiter] = [await raw(1200), await raw()];
    await holder.send('queue', 1, 'k');
    await sleep(400);
    const sentAt = now();
    expect((await holder.send('renew', 1, 'k')).state).toBe('granted');
    await expect.poll(async () => (await waiter.send('queue', 1, 'k')).state).toBe('granted');
    expect(now() - sentAt).toBeGreaterThanOrEqual(1200);
  });

  it('does not revive a ticket that expired unseen', async () => {
    const client = await ownTable(database).raw(200);
    await client.send('queue', 1, 'k');
    await sleep(250);
    expect((await client.send('renew', 1, 'k')).state).toBe('gone');
  });

  it.each(['renew', 'remove'] as const)(
    'leaves a re-created row alone when a %s of the old one lands late',
    async (action) => {
      const { table, raw } = ownTable(database);
      const [old, next] = [await raw(), await raw()];
      const first = await old.send('queue', 1, 'k');
      await query(`DELETE FROM ${table} WHERE name = 'lock/k'`);
      const second = await next.send('queue', 1, 'k');
      expect(tokenOf(second)).toBeGreaterThan(tokenOf(first));
      expect((await old.send(action, 1, 'k')).state).toBe('gone');
      expect(await next.send('renew', 1, 'k')).toEqual(second);
    },
  );

  it('tells a holder at its release that its row was deleted', async () => {
    const { store, table } = ownTable(database);
    const locks = await openInstance(store);
    const call = locks.withLock('k', () => query(`DELETE FROM ${table}`));
    await expect(call).rejects.toThrow(LockLostError);
  });

  it('makes one ticket of a write whose reply was lost', async () => {
    const { table } = ownTable(database);
    const proxy = await proxyTo(server);
    const locks = await openInstance(new Store({ url: proxy.url, table }));
    const dropped = proxy.dropNextReply((request) =>
      [GRANTED, GRANTED.toString('hex')].some((text) => request.includes(text)),
    );
    const lock = await locks.acquire('k');
    await dropped;
    const { holders, waiters } = await locks.inspect('k');
    expect([...holders, ...waiters]).toMatchObject([{ fencingToken: lock.fencingToken }]);
    await lock.release();
    expect(await query(keyRows(table))).toEqual([]);
  });

  it('answers a batch that the database picked as the victim of a deadlock', async () => {
    const { table, raw } = ownTable(database);
    const { connection } = await raw();
    const send = (action: 'queue' | 'renew') =>
      connection.send(
        ['a', 'b', 'c'].map((key) => ({ action, ticket: { id: `x_${key}`, key, limit: 1 } })),
      );
    const granted = await send('queue');
    const { take } = database.createPool(server.url);
    const [gate, rival] = [await take(), await take()];
    const touch = (key: string) =>
      `UPDATE ${table} SET stamp = stamp + 1 WHERE name = 'lock/${key}'`;
    for (const sql of ['BEGIN', touch('b')]) await gate.query(sql);
    // InnoDB spares the transaction that has done more.
    for (const sql of ['BEGIN', ...Array(20).fill(touch('c'))]) await rival.query(sql);

    const renewed = send('renew');
    await untilRows(sessions.blocked, 1);
    const crossing = rival.query(touch('a'));
    await untilRows(sessions.blocked, 2);
    await gate.query('ROLLBACK');
    // This can only go on once the store's statement has been rolled back.
    await crossing;
    await rival.query('ROLLBACK');
    for (const taken of [gate, rival]) taken.release();
    expect(await renewed).toEqual(granted);
  });

  it('loses no update while its connections are killed', async () => {
    const [user, table] = [uniqueName(), uniqueName()];
    await database.createUser(user, 'plain');
    await query(Store.createTableSql(table));
    await query(`GRANT ALL ON ${table} TO ${user}`);
    const store = new Store({ url: asUser(server.url, `${user}:plain`), table });
    let [counter, calls, kills, last] = [0, 0, 0, 0n];
    const work = async () => {
      const locks = await openInstance(store);
      for (; kills < 5; calls++) {
        await locks.withLock('k', async ({ fencingToken }) => {
          expect(fencingToken).toBeGreaterThan(last);
          const seen = counter;
          await sleep(1);
          [counter, last] = [seen + 1, fencingToken];
        });
      }
    };
    const kill = async () => {
      for (; kills < 5; kills++) {
        const target = counter + 10;
        await expect.poll(() => counter).toBeGreaterThan(target);
        await database.killConnections(user);
      }
    };
    await Promise.all([work(), work(), work(), kill()]);
    expect(counter).toBe(calls);
  });

  it('blocks nobody from behind a silent link, and works again once it heals', async () => {
    const { store, table } = ownTable(database);
    const proxy = await proxyTo(server);
    const other = await openInstance(store, { ttl: 1000 });
    const cutOff = await openInstance(new Store({ url: proxy.url, table }), { ttl: 1000 });
    const lock = await cutOff.acquire('k');
    // The renewal reaches the database, and nothing after it does.
    proxy.filter = (_, direction) => (direction === 'reply' && proxy.silence(), true);
    expect(await other.withLock('k', () => lock.signal.aborted)).toBe(true);
    proxy.heal();
    await lock.release();
    expect(await cutOff.withLock('k', ({ held }) => held)).toBe(true);
  });

  it('keeps a connection that has answered while another did not', async () => {
    const [{ table }, proxy] = [ownTable(database), await proxyTo(server)];
    const context = { namespace: 'lock', owner: 'o', ttl: 600_000, timeout: 1500 };
    const store = new Store({ url: proxy.url, table });
    const connection = await store.connect({ ...context, notify() {}, recheck() {} });
    onTestFinished(() => connection.close());
    await expect.poll(() => connection.ping().then(() => 'up')).toBe('up');
    const swallowed = new Promise<void>((resolve) => {
      proxy.rewrite = () => ((proxy.rewrite = undefined), resolve(), '');
    });
    const lost = expect(connection.ping()).rejects.toThrow(/no answer/);
    await swallowed;
    await connection.ping();
    await lost;
    proxy.target = await freePort();
    await connection.ping();
  });

  it('lets no backlog grow behind a silent link', async () => {
    const proxy = await proxyTo(server);
    const connection = await new Store({ url: proxy.url }).connect({
      namespace: 'lock',
      owner: 'o',
      ttl: 60_000,
      timeout: 100,
      notify() {},
      recheck() {},
    });
    onTestFinished(() => connection.close());
    proxy.silence();
    const firstPage = () => connection.list('')[Symbol.asyncIterator]().next();
    const reasons = await Promise.all(
      Array.from({ length: 30 }, () => firstPage().then(() => '', String)),
    );
    const tried = reasons.filter((reason) => reason.includes('no answer'));
    expect(tried.length).toBeOneOf([1, 2]);
  });

  it('fails its work at once when it is closed on a silent link', async () => {
    const proxy = await proxyTo(server);
    const client = await ownTable(database).raw(60_000, proxy.url);
    proxy.silence();
    const work = [client.send('queue', 1, 'k'), client.connection.inspect('k')];
    await sleep(20);
    await client.connection.close();
    for (const result of await Promise.allSettled(work)) {
      expect(result).toMatchObject({ reason: { message: 'the application has shut down' } });
    }
  });

  it('lists in pages, and sweeps what a crashed instance left in any namespace', async () => {
    const { store, table, raw } = ownTable(database);
    const crashed = await raw(60_000);
    const requests = Array.from({ length: 1200 }, (_, serial) => {
      return {
        action: 'queue' as const,
        ticket: { id: `x_${serial}`, key: `k${serial}`, limit: 1 },
      };
    });
    while (requests.length > 0) await crashed.connection.send(requests.splice(0, 100));
    const pages = [];
    for await (const page of crashed.connection.list('k')) pages.push(page.length);
    expect(pages).toEqual([1000, 200]);
    await crashed.connection.close();

    // Two minutes pass for all but one of them.
    await query(`UPDATE ${table} SET stamp = stamp - 120000000 WHERE name <> 'lock/k7'`);
    await openInstance(store, { namespace: 'other', ttl: 500 });
    await untilRows(keyRows(table), 1);
    expect(await (await raw()).connection.inspect('k7')).toHaveLength(1);
  });

  it('keeps a lock, and its tokens growing, through a crash of the database', async () => {
    const { store } = ownTable(database);
    const options = { ttl: 60_000 };
    const [a, b] = [await openInstance(store, options), await openInstance(store, options)];
    const lock = await a.acquire('k');
    await server.nodes[0].kill();
    const next = b.withLock('k', ({ fencingToken }) => !lock.held && fencingToken);
    await server.nodes[0].start();
    await expect.poll(async () => (await b.inspect('k')).waiters).toHaveLength(1);
    expect(lock.held).toBe(true);
    await lock.release();
    expect(await next).toBeGreaterThan(lock.fencingToken);
  });
}
