import { setTimeout as sleep } from 'node:timers/promises';
import { expect, it, onTestFinished } from 'vitest';
import { LockStoreError } from '../../../lib/base/errors.js';
import { now } from '../../../lib/base/time.js';
import { untilWaiting } from '../../../lib/testing/contract-fixture.js';
import { freePort } from '../../servers/server-process.js';
import { openInstance } from '../../support/instance.js';
import {
  asUser,
  type Database,
  markAsReplicated,
  ownTable,
  proxyTo,
  uniqueName,
} from './support.js';

/** Longer than an instance with this `ttl` relies on one check of the address, plus its lease. */
const [TTL, BEYOND_A_CHECK] = [2000, 4200];

/** Where there may be a replica, only a new connection shows that the address has not moved to it. */
export function addressCases(database: Database) {
  const { Store, server, query } = database;

  async function holdAsUser({ replicated = true, ttl = TTL } = {}) {
    const [user, { table, raw }, proxy] = [uniqueName(), ownTable(database), await proxyTo(server)];
    await database.createUser(user, 'pw');
    // MariaDB counts only the connections that were opened under a limit.
    await database.alterUser(user, { connections: 100 });
    await raw();
    if (replicated) await markAsReplicated(database, table);
    await query(`GRANT SELECT, INSERT, UPDATE, DELETE ON ${table} TO ${user}`);
    const { pool, setPassword } = database.createPool(asUser(proxy.url, `${user}:pw`));
    const locks = await openInstance(new Store({ pool, table }), { ttl });
    const logins = { count: 0, delay: 0 };
    proxy.filter = (chunk, direction) => {
      const isLogin = direction === 'request' && chunk.includes(`${user}\0`);
      logins.count += Number(isLogin);
      proxy.delay = isLogin ? logins.delay : 0;
      return true;
    };
    return { user, locks, logins, setPassword, lock: await locks.acquire('k') };
  }

  it('holds no lock while its login is refused, as that may be a new primary', async () => {
    const { user, locks, lock } = await holdAsUser();
    await database.alterUser(user, { password: 'another' });
    await expect.poll(() => lock.held, { timeout: 6000 }).toBe(false);
    await expect(locks.acquire('j')).rejects.toThrow(/refused the store.*password/i);

    await database.alterUser(user, { password: 'pw' });
    expect((await locks.acquire('j')).held).toBe(true);
  });

  // Side by side, as each only waits.
  it('keeps its locks through a new password, a full server and a slow login', async () => {
    const [quiet, alone] = [
      await holdAsUser({ replicated: false }),
      await holdAsUser({ replicated: false }),
    ];
    const [rotated, full, slow] = [
      await holdAsUser(),
      await holdAsUser(),
      await holdAsUser({ ttl: 6000 }),
    ];
    await database.alterUser(alone.user, { password: 'another' });
    await database.alterUser(rotated.user, { password: 'another' });
    rotated.setPassword('another');
    await database.alterUser(full.user, {
      connections: (await database.connectionsOf(full.user)).length,
    });
    // A request has a third of the ttl.
    slow.logins.delay = 2100;
    await sleep(2 * BEYOND_A_CHECK);

    const held = Object.entries({ quiet, alone, rotated, full, slow }).filter(
      ([, one]) => one.lock.held,
    );
    expect(held.map(([name]) => name)).toEqual(['quiet', 'alone', 'rotated', 'full', 'slow']);
    // It opens a connection for each request that is under way at once, and then no more.
    expect(quiet.logins.count).toBeLessThanOrEqual(3);
    expect(rotated.logins.count).toBeGreaterThan(4);
    const keys = Array.from({ length: 200 }, (_, at) => `k${at}`);
    await Promise.all([
      alone.locks.list(),
      ...keys.map((key) => alone.locks.withLock(key, () => {})),
    ]);
  });

  it('adds no ticket once a slow check has made the core give the request up', async () => {
    const [{ table, raw }, proxy] = [ownTable(database), await proxyTo(server)];
    const other = await raw();
    await markAsReplicated(database, table);
    const context = { namespace: 'lock', ttl: 1000, timeout: 500, owner: 'o' };
    const store = new Store({ url: proxy.url, table });
    const connection = await store.connect({ ...context, notify() {}, recheck() {} });
    onTestFinished(() => connection.close());
    await expect.poll(() => connection.ping().then(() => 'up')).toBe('up');
    // By then a check is due. Its first try times out, and its second gets through.
    await sleep(2100);
    proxy.silence();
    const sending = connection.send([
      { action: 'queue', ticket: { id: 'o_1', key: 'k', limit: 1 } },
    ]);
    await Promise.allSettled([sending, sleep(770).then(() => proxy.heal())]);
    expect(await other.connection.inspect('k')).toEqual([]);
  });

  it('goes silent when idle, answers a ping with one query, and wakes for a lock', async () => {
    const [{ table, store }, proxy] = [ownTable(database), await proxyTo(server)];
    const locks = await openInstance(new Store({ url: proxy.url, table }), { ttl: 1000 });
    const other = await openInstance(store);
    const waitForOther = async () => {
      const lock = await other.acquire('k');
      const next = locks.withLock('k', () => lock.held);
      await untilWaiting(other, 'k', 1);
      await lock.release();
      expect(await next).toBe(false);
    };
    await waitForOther();
    let [requests, lastAt] = [0, now()];
    proxy.filter = (_, direction) => {
      if (direction === 'request') [requests, lastAt] = [requests + 1, now()];
      return true;
    };
    const quietFor = () => now() - lastAt;
    await expect.poll(quietFor, { timeout: 12_000 }).toBeGreaterThan(1600);
    requests = 0;
    await locks.ping();
    await sleep(2000);
    expect(requests).toBe(1);
    // A replica may have come and gone meanwhile, so only a new connection will do.
    const before = proxy.target;
    proxy.target = await freePort();
    await expect(locks.acquire('j', locks.settings({ wait: 0 }))).rejects.toThrow(LockStoreError);
    proxy.target = before;
    await waitForOther();
  });
}
