import { expect, it, onTestFinished } from 'vitest';
import type { TicketRequest } from '../../../lib/core/store/contract.js';
import type { RawClient } from '../../../lib/testing/contract-fixture.js';
import { type Database, keyRows, ownTable, proxyTo } from './support.js';

const batchOf = (client: RawClient, action: TicketRequest['action'], keys: string[]) =>
  client.connection.send(keys.map((key, at) => ({ action, ticket: client.ticket(at, key) })));

/** One busy key, one slow instance or one broken row costs nobody else anything. */
export function contentionCases(database: Database) {
  const { server, query } = database;
  const versionOf = async (table: string) =>
    (await query(`SELECT version FROM ${table} WHERE name = 'lock/k'`))[0].version;

  it('serves a distant instance while the row changes between any two of its statements', async () => {
    const { raw } = ownTable(database);
    const proxy = await proxyTo(server);
    const [far, near] = [await raw(60_000, proxy.url), await raw()];
    await near.send('queue', 0, 'k', Infinity);
    proxy.delay = 20;
    let busy = true;
    const churn = (async () => {
      for (let serial = 1; busy; serial++) {
        await near.send('queue', serial, 'k', Infinity);
        await near.send('remove', serial, 'k', Infinity);
      }
    })();
    try {
      const granted = await far.send('queue', 1, 'k', Infinity);
      expect(granted.state).toBe('granted');
      expect(await far.send('renew', 1, 'k', Infinity)).toEqual(granted);
      expect(await far.connection.revoke('k')).toBeGreaterThanOrEqual(2);
      expect((await far.send('remove', 1, 'k', Infinity)).state).toBe('removed');
    } finally {
      busy = false;
      await churn;
    }
  });

  it('takes several patches for more tickets than fit in one', async () => {
    const { table, raw } = ownTable(database);
    const [a, b] = [await raw(), await raw()];
    await a.send('queue', 1, 'k', Infinity);
    const send = (action: TicketRequest['action']) =>
      b.connection.send(
        Array.from({ length: 128 }, (_, at) => ({ action, ticket: b.ticket(at, 'k', Infinity) })),
      );
    const granted = await send('queue');
    expect(new Set(granted.map((status) => 'token' in status && status.token)).size).toBe(128);
    await a.send('renew', 1, 'k', Infinity);
    expect(await send('renew')).toEqual(granted);
    await a.send('remove', 1, 'k', Infinity);
    expect(await send('remove')).toEqual(granted.map(() => ({ state: 'removed' })));
    expect(await query(keyRows(table))).toEqual([]);
  });

  it('makes patches of different sizes and swaps in one round trip', async () => {
    const { raw } = ownTable(database);
    const proxy = await proxyTo(server);
    const [client, other] = [await raw(600_000, proxy.url), await raw(600_000)];
    const keys = ['a', 'b', 'b', 'b', 'c', 'd', 'a', 'e'];
    const send = (actions: Record<number, TicketRequest['action']>) =>
      client.connection.send(
        Object.entries(actions).map(([at, action]) => {
          return { action, ticket: client.ticket(Number(at), keys[Number(at)], Infinity) };
        }),
      );
    for (const [at, key] of ['a', 'b'].entries()) await other.send('queue', at, key, Infinity);
    await send({ 0: 'queue', 1: 'queue', 4: 'queue', 5: 'queue' });

    let requests = 0;
    proxy.filter = (chunk, direction) => {
      requests += Number(
        direction !== 'reply' && /lock\/|6c6f636b2f/.test(chunk.toString('latin1')),
      );
      return true;
    };
    const statuses = await send({
      0: 'remove',
      1: 'renew',
      2: 'queue',
      3: 'queue',
      4: 'remove',
      5: 'renew',
      7: 'queue',
    });
    expect(requests).toBe(1);
    expect(statuses.map(({ state }) => state).join()).toBe(
      'removed,granted,granted,granted,removed,granted,granted',
    );
    const queues = await Promise.all(
      ['a', 'b', 'c', 'd', 'e'].map((key) => other.connection.inspect(key)),
    );
    expect(queues.map(({ length }) => length)).toEqual([1, 4, 0, 1, 1]);
    const tokens = queues[1].map(({ token }) => token);
    expect(tokens).toEqual([...new Set(tokens)].sort((a, b) => a - b));
  });

  it('shares statements among reservations, and lets one of two rivals end each', async () => {
    const { table, raw } = ownTable(database);
    const proxy = await proxyTo(server);
    const [a, b] = [await raw(60_000, proxy.url), await raw()];
    const keys = Array.from({ length: 100 }, (_, at) => `k${at}`);
    const tickets = keys.map((key, at) => a.ticket(at, key));
    await batchOf(a, 'queue', keys);
    let replies = 0;
    proxy.filter = (_, direction) => ((replies += Number(direction === 'reply')), true);
    const made = await Promise.all(
      tickets.map((one) => a.connection.reservations!.extend(one, 1e6)),
    );
    const seen = await Promise.all(keys.map((key) => a.connection.inspect(key)));
    expect(seen.map(([{ id }]) => id)).toEqual(tickets.map(({ id }) => id));
    expect(replies).toBeLessThan(100);

    const endAll = ({ connection }: RawClient) =>
      Promise.all(
        tickets.map((one, at) => connection.reservations!.shorten(one, (made[at] as any).ends, 0)),
      );
    const [byA, byB] = await Promise.all([endAll(a), endAll(b)]);
    expect(byA.map((ended, at) => ended !== byB[at])).toEqual(keys.map(() => true));
    expect(await query(keyRows(table))).toEqual([]);
  });

  it('answers a caller who will not wait without a write', async () => {
    const { table, raw } = ownTable(database);
    const [holder, other] = [await raw(), await raw()];
    await holder.send('queue', 1, 'k');
    const before = await versionOf(table);
    const request = { action: 'queue', ticket: other.ticket(1, 'k'), ifFree: true } as const;
    expect(await other.connection.send([request])).toEqual([{ state: 'busy' }]);
    expect(await versionOf(table)).toBe(before);
  });

  it('keeps the place of a waiter in a crowd without rewriting the queue', async () => {
    const { table, raw } = ownTable(database);
    const [front, back] = [await raw(), await raw(1000)];
    const serials = Array.from({ length: 20 }, (_, at) => at);
    const sendAll = (action: TicketRequest['action']) =>
      front.connection.send(serials.map((at) => ({ action, ticket: front.ticket(at, 'k') })));
    await sendAll('queue');
    await back.send('queue', 1, 'k');
    const before = await versionOf(table);
    for (const end = Date.now() + 1300; Date.now() < end;) {
      expect((await back.send('renew', 1, 'k')).state).toBe('waiting');
    }
    expect(await versionOf(table)).toBe(before);

    await sendAll('remove');
    expect((await back.send('renew', 1, 'k')).state).toBe('granted');
    // A look at the front sees only the lease in the row, so a holder's has to be there.
    const [{ queue }] = await query(keyRows(table));
    const expires = JSON.parse(String(queue)).tickets[0][5];
    expect(expires === 1000 || expires > Date.now()).toBe(true);
  });

  it('tells a waiter in a crowd that its ticket was taken out', async () => {
    const { table, raw } = ownTable(database);
    const client = await raw();
    await batchOf(client, 'queue', Array(20).fill('k'));
    const { id } = client.ticket(19, 'k');
    await query(
      `UPDATE ${table} SET version = 1, queue = replace(queue, '${id}', 'other_1') WHERE name = 'lock/k'`,
    );
    expect((await client.send('renew', 19, 'k')).state).toBe('gone');
  });

  it('fails only the key whose row a foreign transaction keeps locked', async () => {
    const { table, raw } = ownTable(database);
    const client = await raw();
    const keys = ['a', 'b', 'c'];
    const granted = await batchOf(client, 'queue', keys);
    const stranger = await database.createPool(server.url).take();
    onTestFinished(() => stranger.release());
    await stranger.query('BEGIN');
    await stranger.query(`SELECT 1 FROM ${table} WHERE name = 'lock/b' FOR UPDATE`);

    const error = expect.objectContaining({ message: expect.stringMatching(/"lock\/b".*locked/) });
    const failed = { state: 'failed', keyOnly: true, error };
    for (let round = 0; round < 2; round++) {
      expect(await batchOf(client, 'renew', keys)).toEqual([granted[0], failed, granted[2]]);
    }
    await stranger.query('ROLLBACK');
    expect(await batchOf(client, 'renew', keys)).toEqual(granted);
  });

  it('fails only the reservation whose row a foreign transaction keeps locked', async () => {
    const { table, raw } = ownTable(database);
    const client = await raw();
    const keys = ['a', 'b', 'c'];
    await batchOf(client, 'queue', keys);
    const stranger = await database.createPool(server.url).take();
    onTestFinished(() => stranger.release());
    await stranger.query('BEGIN');
    await stranger.query(`SELECT 1 FROM ${table} WHERE name = 'lock/b' FOR UPDATE`);

    const extend = (key: string, at: number) =>
      client.connection.reservations!.extend(client.ticket(at, key), 1e6);
    const granted = { value: { state: 'granted' } };
    const failed = { reason: { message: expect.stringMatching(/"lock\/b".*locked/) } };
    for (let round = 0; round < 2; round++) {
      expect(await Promise.allSettled(keys.map(extend))).toMatchObject([granted, failed, granted]);
    }
    await stranger.query('ROLLBACK');
    expect(await extend('b', 1)).toMatchObject(granted.value);
  });

  it.each(['{"floor":', 'null', '{"floor":0,"issued":0,"tickets":[7]}'])(
    'fails only the key whose row holds %s',
    async (text) => {
      const { table, raw } = ownTable(database);
      const client = await raw();
      await query(`INSERT INTO ${table} VALUES ('lock/b', 1, 1, '${text}')`);
      expect(await batchOf(client, 'queue', ['a', 'b'])).toMatchObject([
        { state: 'granted' },
        { state: 'failed', keyOnly: true },
      ]);
      await expect(client.connection.inspect('b')).rejects.toThrow(/"lock\/b".*no valid queue/);
      for await (const page of client.connection.list(''))
        expect(page).toMatchObject([{ key: 'a' }]);
    },
  );
}
