import { afterEach, beforeEach, describe, expect, it, onTestFinished } from 'vitest';
import { LockError } from '../../../lib/index.js';
import { MySqlStore } from '../../../lib/stores/sql/mysql.js';
import { PostgresStore } from '../../../lib/stores/sql/postgres.js';
import { ContractFixture } from '../../../lib/testing/contract-fixture.js';
import { MYSQLD, startMariaDbPair } from '../../servers/mariadb.js';
import { startPostgresPair } from '../../servers/postgres.js';
import type { Pair } from '../../servers/sql-pair.js';
import { openInstance } from '../../support/instance.js';

describe.each([
  {
    name: 'PostgreSQL',
    start: () => startPostgresPair([], { attached: false }),
    Store: PostgresStore,
  },
  { name: 'MariaDB', start: () => startMariaDbPair({ attached: false }), Store: MySqlStore },
])('$name, when a replica that is behind is promoted', ({ start, Store }) => {
  let pair: Pair;
  beforeEach(async () => void (pair = await start()));
  afterEach(() => pair?.stop());

  it('leaves the old primary in time for a replica that was added later, and then cut off', async () => {
    const open = () => openInstance(new Store({ url: pair.url, table: 'later' }), { ttl: 2000 });
    const holder = await open();
    const early = await holder.acquire('early');
    const marked = () =>
      pair.ask(pair.primary, `SELECT 1 FROM later WHERE queue LIKE '%"replicated"%'`);
    // MySQL does not show whether anyone reads its log.
    expect(await marked()).toHaveLength(MYSQLD && Store === MySqlStore ? 1 : 0);
    await pair.rebuildReplica();
    await expect.poll(marked).toHaveLength(1);
    await pair.catchUp();
    expect(early.held).toBe(true);

    // To an instance that starts now, the primary shows no replica.
    pair.cutOffReplica();
    const late = await open();
    // With connections to spare, it opens none by chance.
    await Promise.all([late.list(), late.ping(), late.ping(), late.ping()]);
    const locks = [await holder.acquire('a'), await late.acquire('b')];
    await pair.promote();
    await (await open()).acquire(['a', 'b']);
    expect(locks.map(({ held }) => held)).toEqual([false, false]);
  });

  // One failover serves all the promises, as a replica takes seconds to build.
  it('lets nobody in beside a holder that it has not heard of', async () => {
    await pair.rebuildReplica();
    const storeAt = (table: string, query = '') => new Store({ url: pair.url + query, table });
    const clientsOf = (table: string, query?: string) => {
      const fixture = new ContractFixture(storeAt(table, query), 0);
      onTestFinished(() => fixture.close());
      return (ttl: number) => fixture.raw(ttl, 'lock');
    };
    const [raw, unchecked] = [clientsOf('long'), clientsOf('unchecked', '?failover=unchecked')];
    const [survivor, exited] = [await raw(600_000), await raw(3_600_000)];
    const survived = await survivor.send('queue', 1, 'replicated');
    await survivor.connection.reservations!.extend(survivor.ticket(1, 'replicated'), 86_400_000);
    await exited.send('queue', 1, 'exited');
    await exited.connection.close();
    const unused = await clientsOf('first')(600_000);
    await unused.connection.ping();
    await unchecked(600_000);
    const [moving, staying] = [await clientsOf('both')(1000), await clientsOf('both')(600_000)];
    await moving.send('queue', 1, 'k');
    await moving.connection.close();
    const options = { ttl: 2000 };
    const [holder, idle] = [
      await openInstance(storeAt('short'), options),
      await openInstance(storeAt('short'), options),
    ];
    await pair.catchUp();

    pair.fallBehind();
    await (await clientsOf('unheard')(600_000)).send('queue', 1, 'k');
    await unused.send('queue', 1, 'k');
    const lock = await holder.acquire('k');
    const old = pair.primary;
    await pair.promote();
    // The old primary lives on, and open connections stay with it.
    const newcomer = await openInstance(storeAt('short'), options);
    const next = newcomer.acquire('k');
    await expect.poll(async () => (await newcomer.inspect('k')).holders).toHaveLength(1);
    // Tokens come from the clock, so this one is later than the newcomer's ticket.
    const late = await holder
      .withLock('late', ({ fencingToken }) => fencingToken, holder.settings({ wait: 0 }))
      .catch(() => 0n);
    const granted = await next;
    expect(lock.held).toBe(false);
    expect(granted.fencingToken).toBeGreaterThan(
      late > lock.fencingToken ? late : lock.fencingToken,
    );
    await expect(idle.acquire('k', idle.settings({ wait: 0 }))).rejects.toThrow(LockError);
    // This ticket has expired on the old primary, but its holder may have renewed it on the new.
    expect((await staying.send('queue', 1, 'k')).state).toBe('paused');
    await old.kill();

    // The pause is as long as the leases of instances that were running, and no reservation counts.
    const status = await (await raw(1000)).send('queue', 1, 'k');
    expect(status).toMatchObject({ state: 'paused', pause: { reason: 'failover' } });
    const remaining = status.state === 'paused' ? status.pause!.remaining : 0;
    expect(remaining).toBeGreaterThan(500_000);
    expect(remaining).toBeLessThan(630_100);

    // The replica has missed this instance's first lock, but knows how long that may last.
    const first = await (await clientsOf('first')(1000)).send('queue', 1, 'k');
    expect(first.state === 'paused' && first.pause!.remaining).toBeGreaterThan(500_000);

    const unheard = await clientsOf('unheard')(600_000);
    expect((await unheard.send('queue', 1, 'k')).state).toBe('paused');

    await expect.poll(() => survivor.send('renew', 1, 'replicated')).toEqual(survived);
    const extending = survivor.connection.reservations!.extend(survivor.ticket(1, 'replicated'), 1);
    await expect(extending).rejects.toThrow(/grants nothing/);
    expect((await (await unchecked(600_000)).send('queue', 1, 'k')).state).toBe('granted');
    // That instance has not hidden the failover from one that looks for it.
    expect((await (await clientsOf('unchecked')(600_000)).send('queue', 1, 'j')).state).toBe(
      'paused',
    );
  });
});
