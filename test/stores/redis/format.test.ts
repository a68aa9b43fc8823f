import { hash } from 'node:crypto';
import { Redis } from 'ioredis';
import { expect, it, onTestFinished } from 'vitest';
import { LockBusyError, type Ticket } from '../../../lib/index.js';
import { connectRedis } from '../../../lib/stores/redis/redis.connection.js';
import { settingsFromUrl } from '../../../lib/stores/redis/settings.js';
import { redisCommand, startRedis } from '../../servers/redis.js';
import { deploy } from './fixture.js';

// Instances of different releases share a store, so nothing here may change.

it('reads a ticket as the docs lay it out', async () => {
  const { nodes, a } = await deploy(startRedis());
  const head = Buffer.alloc(27);
  head.writeUInt16LE(1);
  head.writeDoubleLE(5, 2);
  head.writeDoubleLE(Date.now() + 60_000, 10);
  head.writeDoubleLE(1_000_000, 18);
  head.writeInt8(-2, 26);
  const ticket = Buffer.concat([head, Buffer.from('web-1_42_0123456789ab_7\0')]);
  await redisCommand(nodes[0], 'HSET', 'lock:locks', 'k', ticket as never);

  expect((await a.inspect('k')).holders).toMatchObject([
    {
      host: 'web-1',
      pid: 42,
      mode: 'exclusive',
      since: new Date(1_000_000),
      fencingToken: 5120n,
      revoked: false,
    },
  ]);
  await expect(a.acquire('k', a.settings({ wait: 0 }))).rejects.toThrow(LockBusyError);
});

it('writes a tie as an expired ticket behind its own', async () => {
  const { nodes, a } = await deploy(startRedis());
  const client = new Redis({ port: nodes[0].port });
  onTestFinished(() => client.disconnect());
  const queue = (id: string, key: string, tie?: object) =>
    ({ action: 'queue', ticket: { id, key, limit: 1 }, tie }) as const;
  const tie = {};
  await a.redis.send([queue('o_1', 'b')]);
  await a.redis.send([queue('o_2', 'a', tie), queue('o_3', 'b', tie)]);

  const packed = (await client.hgetBuffer('lock:locks', 'a'))!;
  expect([packed.readInt8(26), packed.toString('latin1', 27, 31)]).toEqual([-1, 'o_2\0']);
  const rest = packed.subarray(31);
  expect([rest.readUInt16LE(), rest.readDoubleLE(2), rest.readDoubleLE(10)]).toEqual([
    65_535, 0, 0,
  ]);
  expect(rest.toString('latin1', 27)).toBe('["o_2","a","b"]\0');
});

it('puts each key in the same Cluster hash as ever', async () => {
  const context = {
    namespace: 'lock',
    ttl: 1000,
    timeout: 500,
    owner: 'o',
    notify() {},
    recheck() {},
  };
  const connection = await connectRedis(settingsFromUrl('redis+cluster://127.0.0.1'), context);
  await connection.close();
  const hashOf = (key: string) => connection['shards'].of(key).hash;
  expect(['a', 'stock:42', '😀'].map(hashOf)).toMatchInlineSnapshot(`
    [
      "lock:locks:{18}",
      "lock:locks:{5f}",
      "lock:locks:{34}",
    ]
  `);
});

it('writes a reservation, a record and a long queue as the docs lay them out', async () => {
  const { nodes, a } = await deploy(startRedis());
  const client = new Redis({ port: nodes[0].port });
  onTestFinished(() => client.disconnect());
  const tickets = Array.from({ length: 65 }, (_, n) => ({ id: `o_${n}`, key: 'k', limit: 1 }));
  const queue = (some: Ticket[]) =>
    a.redis.send(some.map((ticket) => ({ action: 'queue', ticket })));
  const stored = async (field: string | Buffer) => {
    const packed = (await client.hgetBuffer('lock:locks', field))!;
    const id = packed.toString('latin1', 27, packed.indexOf(0, 27));
    return { expires: packed.readDoubleLE(10), mark: packed.readDoubleLE(18) % 1, id };
  };

  await queue([tickets[0]]);
  expect((await stored('k')).mark).toBe(0.25);
  const { ends } = (await a.redis.reservations.extend(tickets[0], 60_000)) as { ends: number };
  expect(await stored('k')).toEqual({ expires: ends, mark: 0.5, id: 'o_0' });

  await queue(tickets.slice(1));
  const line = tickets.map(({ id }) =>
    String.fromCharCode(35 + (parseInt(hash('sha1', id).slice(0, 4), 16) % 90)),
  );
  const summary = await stored('k');
  expect([summary.expires, summary.id.replace(/\d{13}/, 'T')]).toEqual([
    ends,
    `#1,1,1,T_${line.join('')}`,
  ]);
  expect((await stored(Buffer.from(`\xff${line[0]}k`, 'latin1'))).id).toBe('o_0');

  await a.redis.records.write([
    { name: 'n', expected: undefined, version: 'v_1', value: 'a b', keep: 60_000 },
  ]);
  expect(await client.get('lock:records:{r}:n')).toMatch(/^\d{13} v_1 a b$/);
  expect(await client.pttl('lock:records:{r}:n')).toBeGreaterThan(0);
});

it('writes the state as the docs lay it out', async () => {
  const { nodes } = await deploy(startRedis(), 4321);
  const read = "return { struct.unpack('<ssdddddddbds', redis.call('HGET', KEYS[1], '')) }";
  const [epoch, server, ...rest] = (await redisCommand(
    nodes[0],
    'EVAL',
    read,
    1,
    'lock:locks',
  )) as string[];
  expect(await redisCommand(nodes[0], 'INFO', 'server')).toContain(`run_id:${server}\r`);
  expect(epoch).toMatch(new RegExp(`^${server.slice(0, 8)}\\d{16}$`));
  const time = expect.closeTo(Date.now(), -6);
  const any = expect.any(Number);
  expect(rest).toEqual([0, time, any, 0, time, 0, 4321, 0, any, '0', any]);
});
