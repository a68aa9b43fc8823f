import { describe, expect, it } from 'vitest';
import { LockBusyError, type RecordChange, type ReservationStatus } from '../../../lib/index.js';
import type { Link } from '../../../lib/stores/zookeeper/client/link.js';
import { check, create, remove } from '../../../lib/stores/zookeeper/client/protocol.js';
import { untilWaiting } from '../../../lib/testing/contract-fixture.js';
import { startZooKeeper } from '../../servers/zookeeper.js';
import { urlOf, useZooKeeper } from './fixture.js';

const zk = useZooKeeper(startZooKeeper);

const HOUR = 3_600_000;

function change(name: string, more: Partial<RecordChange> = {}): RecordChange {
  return { name, expected: undefined, version: 'v1', value: 'value', keep: HOUR, ...more };
}

/** The nodes without children, as paths from the namespace's node. */
async function leaves(link: Link, path = zk.root): Promise<string[]> {
  const children = await link.children(path);
  if (children.length === 0) return [path.slice(zk.root.length)];
  return (await Promise.all(children.map((name) => leaves(link, `${path}/${name}`)))).flat().sort();
}

function indexDirectory(time: number) {
  const second = Math.ceil(time / 1000);
  return `/~expiry/${Math.floor(second / 3600)}/${second}`;
}

/** A client that holds `k`, and reserves it with `extend`. */
async function holder(context = {}, url?: string) {
  const client = await zk.raw(context, url);
  const { token } = (await client.send('queue')) as { token: number };
  const ticket = { id: `${client.owner}_0`, key: 'k', limit: 1 };
  const extend = async (duration: number) => {
    const status = await client.connection.reservations!.extend(ticket, duration);
    return status as Extract<ReservationStatus, { state: 'granted' }>;
  };
  return { ...client, ticket, token, extend };
}

describe('the stored format', () => {
  it('keeps a record in one node, with one entry in the expiry index', async () => {
    const [{ connection }, outsider] = [await zk.raw(), await zk.outsider()];
    await connection.records!.write([change('a:b', { value: 'first' })]);
    await connection.records!.write([
      change('a:b', { expected: 'v1', version: 'v2', value: 'two\nlines' }),
    ]);

    const node = await outsider.read(`${zk.root}/~records/67/a:b`);
    const [, expires, tag] = /^(\d{13}) ([\w-]{12}) v2\ntwo\nlines$/.exec(node!.data)!;
    const found = await leaves(outsider);
    expect(found.filter((path) => !/^\/~expiry\/\d+(\/\d+)?$/.test(path))).toEqual([
      '/~clock',
      `${indexDirectory(Number(expires))}/a:b~${tag}`,
      '/~records/67/a:b',
    ]);
  });

  it('keeps a reservation as a persistent ticket, with its terms in the name of a child', async () => {
    const [{ ticket, token, extend, connection }, outsider] = [await holder(), await zk.outsider()];
    const [{ since }] = await connection.inspect('k');
    const { ends } = await extend(HOUR);
    const name = `${ticket.id}~1-lock-000000000`;

    expect(await leaves(outsider)).toEqual([
      `/k/${name}/${ends}_${token}_${since}`,
      '/~clock',
      `${indexDirectory(ends)}/=k=${name}`,
    ]);
    const stat = await outsider.read(`${zk.root}/k/${name}`);
    expect(stat).toMatchObject({ ephemeralOwner: 0n, version: 0 });
  });
});

describe('reservations', () => {
  it('stays ahead of those who waited for its ticket, with a lower token', async () => {
    const [{ ticket, extend, connection }, other] = [await holder(), await zk.instance()];
    const waiter = other.acquire('k');
    await untilWaiting(other, 'k', 1);
    const { token, ends } = await extend(HOUR);
    expect(await connection.inspect('k')).toMatchObject([{ token }, { state: 'waiting' }]);
    await connection.reservations!.shorten(ticket, ends, 0);
    expect((await waiter).fencingToken >> 10n).toBeGreaterThan(token);
  });

  it('can still be renewed, extended and removed by an owner that lost the reply', async () => {
    const [proxy, other] = [await zk.proxy(), await zk.instance()];
    const { token, extend, send } = await holder({}, urlOf(proxy));
    void proxy.dropNextReply((bytes) => bytes.includes('=k='));
    await expect(extend(HOUR)).rejects.toThrow(/closed|reset/i);
    await expect.poll(() => send('renew')).toEqual({ state: 'granted', token });
    await expect(other.acquire('k', other.settings({ wait: 0 }))).rejects.toThrow(LockBusyError);
    expect(await send('remove')).toEqual({ state: 'removed' });
    expect(await other.list()).toEqual([]);
  });

  it('can be renewed and removed by its owner, and by nobody else', async () => {
    const [{ ticket, token, extend, send }, other] = [await holder(), await zk.raw()];
    await extend(HOUR);
    expect(await send('renew')).toEqual({ state: 'granted', token });
    await other.connection.reservations!.extend(ticket, HOUR);
    expect(await other.connection.send([{ action: 'remove', ticket }])).toEqual([
      { state: 'gone' },
    ]);
    expect(await send('remove')).toEqual({ state: 'removed' });
    expect(await other.connection.inspect('k')).toEqual([]);
  });

  it('spends about one transaction on each of many that are made at once', async () => {
    const [{ owner, connection, sendAll }, outsider] = [await zk.raw(), await zk.outsider()];
    const keys = Array.from({ length: 100 }, (_, index) => `k${index}`);
    await sendAll('queue', keys);
    const zxid = async () => (await outsider.transact([check('/')])).zxid;
    const before = await zxid();
    const statuses = await Promise.all(
      keys.map((key, at) =>
        connection.reservations!.extend({ id: `${owner}_${at}`, key, limit: 1 }, HOUR),
      ),
    );
    expect(statuses.filter(({ state }) => state !== 'granted')).toEqual([]);
    expect((await zxid()) - before).toBeLessThan(150);
  });

  it('gives each of several extensions at once an end of its own', async () => {
    const { ticket, extend } = await holder();
    await extend(HOUR);
    const rivals = await Promise.all([1, 2, 3, 4].map(() => zk.raw()));
    const statuses = await Promise.all(
      rivals.map(({ connection }) => connection.reservations!.extend(ticket, 0)),
    );
    expect(new Set(statuses.map((status) => 'ends' in status && status.ends)).size).toBe(4);
  });
});

describe('the sweep', () => {
  it('leaves nothing of what has expired, though its maker has gone, and spares the rest', async () => {
    const [{ connection, extend }, outsider] = [await holder(), await zk.outsider()];
    await extend(50);
    const names = Array.from({ length: 300 }, (_, index) => `r${index}`);
    await connection.records!.write(names.map((name) => change(name, { keep: 50 })));
    await connection.records!.write([change('kept')]);
    await connection.close();

    await zk.raw({ ttl: 400 });
    await expect
      .poll(() => leaves(outsider))
      .toEqual(['/~clock', expect.stringMatching(/\/kept~/), expect.stringMatching(/\/kept$/)]);
  });

  it('leaves no directory behind for a write that never arrived', async () => {
    const [proxy, outsider] = [await zk.proxy(), await zk.outsider()];
    const { connection } = await zk.raw({}, urlOf(proxy));
    proxy.filter = (bytes) => !bytes.includes('never');
    await expect(connection.records!.write([change('r', { value: 'never' })])).rejects.toThrow();
    await expect.poll(() => leaves(outsider)).toEqual(['/~clock']);
  });

  it('spares a record when an entry of an earlier version has come back', async () => {
    const [{ connection }, outsider] = [await zk.raw({ ttl: 400 }), await zk.outsider()];
    await connection.records!.write([change('r')]);
    const old = ['/0', '/0/1', '/0/1/r~earlier'].map((end) => `${zk.root}/~expiry${end}`);
    await outsider.transact(old.map((path) => create(path, 'persistent')));
    await expect.poll(() => outsider.read(old[0])).toBeUndefined();
    expect(await connection.records!.read(['r'])).toEqual([{ version: 'v1', value: 'value' }]);
  });

  it('forgets a reservation that was deleted by hand', async () => {
    const [{ extend }, outsider] = [await holder({ ttl: 400 }), await zk.outsider()];
    await extend(500);
    const child = zk.root + (await leaves(outsider))[0];
    await outsider.transact([remove(child), remove(child.replace(/\/\w+$/, ''))]);
    await expect.poll(() => leaves(outsider)).toEqual(['/~clock']);
  });

  it('makes locking, listing and sweeping read nothing of the records that are not due', async () => {
    const [{ connection }, proxy] = [await zk.raw(), await zk.proxy()];
    const names = Array.from({ length: 1000 }, (_, index) => `kept${index}`);
    await connection.records!.write(names.map((name) => change(name)));
    await connection.records!.write([change('due', { keep: 1 })]);
    let traffic = '';
    proxy.filter = (bytes) => Boolean((traffic += bytes.toString('latin1')));

    const a = await zk.instance({ ttl: 1000 }, urlOf(proxy));
    await a.withLock('k', async () => expect(await a.list()).toHaveLength(1));
    await expect.poll(() => traffic).toMatch(/~records\/\w\w\/due/);
    expect(traffic).not.toContain('kept');
  });
});
