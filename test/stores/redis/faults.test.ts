import { setTimeout as sleep } from 'node:timers/promises';
import { describe, expect, it } from 'vitest';
import { LockBusyError, LockStoreError } from '../../../lib/index.js';
import { RedisStore } from '../../../lib/stores/redis/index.js';
import { ContractFixture, untilWaiting } from '../../../lib/testing/contract-fixture.js';
import { redisCommand, startRedis, startRedisWithReplicas } from '../../servers/redis.js';
import { deploy, expectOneHolderAcross, open, proxyTo, setNx, TTL, urlOf } from './fixture.js';

describe('one Redis', () => {
  it('makes one ticket of a request whose reply was lost', async () => {
    const { nodes, b } = await deploy(startRedis());
    const proxy = await proxyTo(nodes[0]);
    const a = await open(urlOf(proxy), 60_000);
    const dropped = proxy.dropNextReply((request) => request.includes('"k"'));
    const lock = await a.acquire('k');
    await dropped;
    expect(await b.inspect('k')).toMatchObject({
      holders: [{ fencingToken: lock.fencingToken }],
      waiters: [],
    });
    await lock.release();
    expect(await b.list()).toEqual([]);
  });

  it('tells a holder whose traffic is dropped before another enters, and reconnects', async () => {
    const { nodes, b } = await deploy(startRedis());
    const proxy = await proxyTo(nodes[0]);
    const a = await open(urlOf(proxy));
    const { signal } = await a.acquire('k');
    proxy.silence();
    expect(await b.withLock('k', () => signal.aborted)).toBe(true);
    proxy.heal();
    expect(await a.withLock('k', () => 'again')).toBe('again');
  });

  it("gives up a silent link at a record's own deadline, so that the next try gets through", async () => {
    const { nodes } = await deploy(startRedis());
    const proxy = await proxyTo(nodes[0]);
    const { records } = (await open(urlOf(proxy))).redis;
    const change = { name: 'r', expected: undefined, version: 'v', value: 'x', keep: 60_000 };
    proxy.silence();
    await expect(records.write([change])).rejects.toThrow(/no answer within/);
    proxy.heal();
    expect(await records.write([change])).toEqual([true]);
  });

  it('keeps a lock, and wakes its waiter, after connections are cut and scripts flushed', async () => {
    const { nodes, a, b } = await deploy(startRedis(), 120_000);
    const lock = await a.acquire('k');
    const next = b.withLock('k', () => 'ran', b.settings({ wait: 5000 }));
    await untilWaiting(a, 'k', 1);
    await redisCommand(nodes[0], 'CLIENT', 'KILL', 'TYPE', 'pubsub');
    await redisCommand(nodes[0], 'SCRIPT', 'FLUSH');
    await lock.release();
    expect(await next).toBe('ran');
    expect(a.seen.map(({ type }) => type)).toEqual(['acquired', 'released']);
  });

  it('sends one message for a release, to the next waiter alone', async () => {
    const { nodes, url, a } = await deploy(startRedis(), 120_000);
    const lock = await a.acquire('k');
    const waiters = await Promise.all([1, 2, 3, 4].map(() => open(url, 120_000)));
    const calls = waiters.map((locks) => locks.acquire('k'));
    for (const call of calls) call.catch(() => {});
    await untilWaiting(a, 'k', 4);
    await redisCommand(nodes[0], 'CONFIG', 'RESETSTAT');
    await lock.release();
    await Promise.any(calls);
    expect(await redisCommand(nodes[0], 'INFO', 'commandstats')).toContain(
      'cmdstat_publish:calls=1,',
    );
    expect(await redisCommand(nodes[0], 'INFO', 'commandstats')).not.toContain('cmdstat_wait');
  });

  it('says nothing while it is idle', async () => {
    const { nodes, a, b } = await deploy(startRedis(), 300);
    await Promise.all([a.withLock('k', () => {}), b.close()]);
    a.redis['shards'].all[0].wokenAt -= 4000;
    const commandsInFiveBeats = async () => {
      await redisCommand(nodes[0], 'CONFIG', 'RESETSTAT');
      await sleep(150);
      return String(await redisCommand(nodes[0], 'INFO', 'commandstats')).match(
        /_(eval|info|ping)/g,
      );
    };
    await expect.poll(commandsInFiveBeats, { timeout: 3000 }).toBeNull();
  });

  it('sweeps away what a dead process left on keys that nobody wants again', async () => {
    const { nodes, url } = await deploy(startRedis(), 500);
    const fixture = Object.assign(new ContractFixture(new RedisStore({ url }), 0), {
      namespace: 'lock',
    });
    const dead = await fixture.raw(200);
    await Promise.all(Array.from({ length: 2000 }, (_, n) => dead.send('queue', n, `k${n}`)));
    await fixture.close();
    await expect.poll(() => redisCommand(nodes[0], 'HLEN', 'lock:locks')).toBe(1);
    expect(await redisCommand(nodes[0], 'DBSIZE')).toBe(1);
  });

  it.each([
    ['a restart with no data', (node: any) => node.kill().then(() => node.start())],
    ['FLUSHALL', (node: any) => redisCommand(node, 'FLUSHALL')],
  ])('has one holder across %s, where SET NX has two', async (_name, fault) => {
    const { nodes, a, b } = await deploy(startRedis());
    expect(await setNx(nodes[0])).toBe(true);
    await expectOneHolderAcross(a, b, () => fault(nodes[0]));
    expect(await setNx(nodes[0])).toBe(true);
  });

  it('has one holder across a restart from an old snapshot, also with a new instance', async () => {
    const { nodes, url, a, b } = await deploy(startRedis());
    await b.close();
    await redisCommand(nodes[0], 'SAVE');
    const proxy = await proxyTo(nodes[0]);
    await a.close();
    const lock = await (await open(urlOf(proxy))).acquire('k');
    proxy.silence();
    await nodes[0].kill();
    await nodes[0].start();
    expect(await (await open(url)).withLock('k', () => lock.held)).toBe(false);
  });

  it('has one holder when the address leads to another server and back', async () => {
    const [{ nodes }, other] = [await deploy(startRedis()), await deploy(startRedis())];
    const [toA, toB] = [await proxyTo(nodes[0]), await proxyTo(nodes[0])];
    const [a, b] = [await open(urlOf(toA)), await open(urlOf(toB))];
    for (const proxy of [toA, toB]) Object.assign(proxy, { target: other.nodes[0].port }).cut();
    await b.withLock('k', () => {});
    await expectOneHolderAcross(a, b, async () => {
      toA.silence();
      Object.assign(toB, { target: nodes[0].port }).cut();
    });
  });

  it('pauses for the longest lease in use, and calls that an outage', async () => {
    const { nodes, url } = await deploy(startRedis(), 300);
    const proxy = await proxyTo(nodes[0]);
    const lock = await (await open(urlOf(proxy), 2500)).acquire('k');
    const short = await open(url, 300);
    proxy.silence();
    await redisCommand(nodes[0], 'FLUSHALL');
    await expect(short.acquire('k', short.settings({ wait: 0 }))).rejects.toThrow(LockStoreError);
    expect(await short.withLock('k', () => lock.held)).toBe(false);
  });
});

describe('a Redis that is short of memory', () => {
  it('keeps records under volatile eviction, and sweeps them once they have expired', async () => {
    const { nodes, a } = await deploy(startRedis(['maxmemory-policy volatile-lru']));
    const { records } = a.redis;
    const change = { name: 'kept', expected: undefined, version: 'v', value: 'x', keep: 60_000 };
    const brief = Array.from({ length: 250 }, (_, n) => ({ ...change, name: `r${n}`, keep: 1 }));
    await records.write([change, ...brief]);
    await sleep(2);
    expect(await records.read(['r0'])).toEqual([undefined]);
    expect(await records.write([{ ...brief[1], version: 'w' }])).toEqual([true]);
    expect(await setNx(nodes[0])).toBe(true);
    await redisCommand(nodes[0], 'CONFIG', 'SET', 'maxmemory', 1);
    const keys = async () => ((await redisCommand(nodes[0], 'KEYS', '*')) as string[]).sort();
    await expect
      .poll(keys)
      .toEqual(['lock:locks', 'lock:records:{r}:#ends', 'lock:records:{r}:kept']);
    expect(await records.read(['kept'])).toEqual([{ version: 'v', value: 'x' }]);
    await records.write([{ ...change, expected: 'v', keep: 0 }]);
    expect(await keys()).toEqual(['lock:locks']);
  });

  it('keeps locks under volatile eviction, which takes a SET NX lock', async () => {
    const { nodes, a, b } = await deploy(startRedis(['maxmemory-policy volatile-lru']));
    const lock = await a.acquire('k');
    expect(await setNx(nodes[0])).toBe(true);
    await redisCommand(nodes[0], 'CONFIG', 'SET', 'maxmemory', 1);
    await expect.poll(() => redisCommand(nodes[0], 'EXISTS', 'plain')).toBe(0);
    await expect(setNx(nodes[0])).rejects.toThrow(/OOM/);
    await sleep(TTL);
    expect(lock.held).toBe(true);
    await expect(b.acquire('k', b.settings({ wait: 0 }))).rejects.toThrow(LockBusyError);
    await lock.release();
    expect(await b.withLock('k', () => 'ran')).toBe('ran');
  });
});

describe('a Redis with a replica', () => {
  it('goes on when the replica dies', async () => {
    const { nodes, a } = await deploy(startRedisWithReplicas());
    const lock = await a.acquire('k');
    await nodes[1].kill();
    await sleep(TTL);
    expect(lock.held).toBe(true);
  });

  it('keeps a held lock, and grants more, after the sole replica is promoted', async () => {
    const { nodes } = await deploy(startRedisWithReplicas());
    const address = await proxyTo(nodes[0]);
    const [a, b] = [await open(urlOf(address)), await open(urlOf(address))];
    const lock = await a.acquire('k');
    await nodes[0].kill();
    await redisCommand(nodes[1], 'REPLICAOF', 'NO', 'ONE');
    address.target = nodes[1].port;
    expect(await b.withLock('other', () => lock.held)).toBe(true);
    await expect(b.acquire('k', b.settings({ wait: 0 }))).rejects.toThrow(LockBusyError);
  });

  it('refuses to start on the replica', async () => {
    const { nodes } = await deploy(startRedisWithReplicas());
    await expect(open(urlOf(nodes[1]))).rejects.toThrow(/is a replica. Locks need the master/);
  });
});
