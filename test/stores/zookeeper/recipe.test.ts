import { execFile } from 'node:child_process';
import { promisify } from 'node:util';
import { describe, expect, it } from 'vitest';
import { LockBusyError } from '../../../lib/index.js';
import { check, create, remove, write } from '../../../lib/stores/zookeeper/client/protocol.js';
import { untilWaiting } from '../../../lib/testing/contract-fixture.js';
import { javaProgram, startZooKeeper } from '../../servers/zookeeper.js';
import { useZooKeeper } from './fixture.js';

const zk = useZooKeeper(() =>
  startZooKeeper({
    // Without the server's sweep, an empty parent can only be removed by the store.
    jvm: ['-XX:TieredStopAtLevel=1', '-Dznode.container.checkIntervalMs=3600000'],
    async seed(directory) {
      const [java, ...args] = javaProgram(new URL('WornKey.java', import.meta.url));
      await promisify(execFile)(java, [...args, directory]);
    },
  }),
);

const numbered = (count: number, prefix = 'k') =>
  Array.from({ length: count }, (_, index) => `${prefix}${index}`);

describe('nodes', () => {
  it('keeps a ticket as an ephemeral node under /<namespace>/<key>, fenced by its zxid', async () => {
    const [a, outsider] = [await zk.instance(), await zk.outsider()];
    const settings = a.settings({ limit: 2 });
    const locks = [await a.acquire('stock:42', settings), await a.acquire('stock:42', settings)];
    const parent = `${zk.root}/stock:42`;
    const names = (await outsider.children(parent)).sort();

    expect(names).toEqual([0, 1].map((at) => expect.stringMatching(`~2-lock-000000000${at}$`)));
    for (const [at, name] of names.entries()) {
      const stat = (await outsider.read(`${parent}/${name}`))!;
      expect(stat.ephemeralOwner).not.toBe(0n);
      expect(locks[at].fencingToken >> 10n).toBe(BigInt(stat.czxid));
    }
  });

  it('leaves the root empty, and tokens growing, after 1,000 keys raced their removal', async () => {
    const instances = [await zk.instance(), await zk.instance(), await zk.instance()];
    const tokens = new Map<string, bigint[]>(numbered(1000).map((key) => [key, []]));
    const pass = async (locker: (typeof instances)[0]) => {
      const keys = tokens.keys();
      const caller = async () => {
        for (const key of keys) {
          await locker.withLock(key, (lock) => tokens.get(key)!.push(lock.fencingToken));
        }
      };
      await Promise.all(Array.from({ length: 40 }, caller));
    };
    await Promise.all(instances.map(pass));

    for (const [first, second, third] of tokens.values()) {
      expect(first < second && second < third).toBe(true);
    }
    const outsider = await zk.outsider();
    await expect.poll(() => zk.keys(outsider)).toEqual([]);
  });

  it('takes a foreign lock node for a holder, and passes over other children', async () => {
    const [a, outsider] = [await zk.instance(), await zk.outsider()];
    const parent = `${zk.root}/k`;
    await outsider.transact(
      ['', '/0-notes', '/leases', '/order-0000000000'].map((name) =>
        create(parent + name, 'persistent'),
      ),
    );
    await a.withLock('k', () => {}, a.settings({ wait: 0 }));
    expect(await a.list()).toEqual([]);

    const { paths } = await outsider.transact([create(`${parent}/lock-`, 'ephemeralSequential')]);
    const reader = a.settings({ wait: 0, mode: 'shared' });
    await expect(a.acquire('k', reader)).rejects.toThrow(LockBusyError);
    await outsider.transact([remove(paths[0]!)]);
    expect((await a.acquire('k', reader)).held).toBe(true);
  });

  it('leaves a node with data in it standing, though it served as a parent', async () => {
    const [a, outsider] = [await zk.instance(), await zk.outsider()];
    const parent = `${zk.root}/settings`;
    await outsider.transact([create(parent, 'persistent'), write(parent, 'precious')]);
    await a.withLock('settings', () => {});
    await a.close();
    expect((await outsider.read(parent))?.data).toHaveLength(8);
  });

  it('serves in order, one at a time, when a key has used up its sequence numbers', async () => {
    const open = () => zk.instance({ namespace: 'worn' });
    const [first, outsider] = [await open(), await zk.outsider()];
    let holder = await first.acquire('k');
    const waiters = [];
    for (let place = 1; place <= 6; place++) {
      waiters.push((await open()).acquire('k'));
      await untilWaiting(first, 'k', place);
    }
    const names = await outsider.children('/worn/k');
    expect(names.filter((name) => name.endsWith('lock-2147483647')).length).toBeGreaterThan(3);

    for (const waiter of waiters) {
      const { holders } = await first.inspect('k');
      expect(holders.map(({ fencingToken }) => fencingToken)).toEqual([holder.fencingToken]);
      await holder.release();
      holder = await waiter;
    }
  });
});

describe('watches', () => {
  const watchedPaths = () => zk.watchedTickets();

  it('wakes one of 50 waiting clients with each release, by the count of the server', async () => {
    const first = await zk.instance();
    const lock = await first.acquire('k');
    const instances = await Promise.all(Array.from({ length: 50 }, () => zk.instance()));
    const waiters = instances.map((locker) => locker.acquire('k'));
    await expect.poll(watchedPaths).toHaveLength(50);
    const fired = async () =>
      (await zk.metric('sum_node_deleted_watch_count')) +
      (await zk.metric('sum_node_children_watch_count')) +
      (await zk.metric('sum_node_changed_watch_count'));

    const before = await fired();
    await lock.release();
    await Promise.race(waiters);
    expect((await fired()) - before).toBe(1);

    await Promise.all(waiters.map(async (waiter) => (await waiter).release()));
    expect((await fired()) - before).toBe(50);
    expect(await watchedPaths()).toEqual([]);
  });

  it('takes back the watch of a waiter that gives up', async () => {
    const [a, b] = [await zk.instance(), await zk.instance()];
    await a.acquire('k');
    const controller = new AbortController();
    const waiter = b.acquire('k', b.settings({ signal: controller.signal }));
    await expect.poll(watchedPaths).toHaveLength(1);
    controller.abort('enough');
    await expect(waiter).rejects.toBe('enough');
    await expect.poll(watchedPaths).toEqual([]);
  });

  it('wakes a second waiter of one process after the first has given up', async () => {
    const notices: string[] = [];
    const [holder, waiter] = [
      await zk.raw(),
      await zk.raw({ notify: (id, { state }) => void notices.push(`${id.at(-1)} ${state}`) }),
    ];
    await holder.send('queue');
    await waiter.sendAll('queue', ['k', 'k']);
    await waiter.send('remove');
    await holder.send('remove');
    await expect.poll(() => notices).toEqual(['1 granted']);
  });
});

describe('batches', () => {
  it('spends one transaction on a whole batch of creates, renewals or removals', async () => {
    const [client, outsider] = [await zk.raw(), await zk.outsider()];
    const zxid = async () => (await outsider.transact([check('/')])).zxid;
    const answers = { queue: 'granted', renew: 'granted', remove: 'removed' } as const;
    for (const action of ['queue', 'renew', 'remove'] as const) {
      const before = await zxid();
      const statuses = await client.sendAll(action, numbered(100));
      expect((await zxid()) - before - 1).toBe(1);
      expect(statuses.filter(({ state }) => state === answers[action])).toHaveLength(100);
    }
  });

  it('answers for each ticket, though one refusal undoes their whole transaction', async () => {
    const [client, other, outsider] = [await zk.raw(), await zk.raw(), await zk.outsider()];
    const states = async (action: 'queue' | 'renew' | 'remove') =>
      (await client.sendAll(action, numbered(4))).map(({ state }) => state);
    await other.send('queue', 'k1');
    expect(await states('queue')).toEqual(['granted', 'waiting', 'granted', 'granted']);

    await other.connection.revoke('k2');
    const [name] = await outsider.children(`${zk.root}/k3`);
    await outsider.transact([remove(`${zk.root}/k3/${name}`)]);
    expect(await states('renew')).toEqual(['granted', 'waiting', 'revoked', 'gone']);
    expect(await states('remove')).toEqual(['removed', 'removed', 'removed', 'gone']);
    await expect.poll(() => zk.keys(outsider)).toEqual(['k1']);
  });

  it('reads many nodes at once, and answers for each, present, missing or closed', async () => {
    const [outsider, owner] = [await zk.outsider(), await zk.outsider({ credentials: 'a:b' })];
    const [full, missing, empty, closed] = ['', '/none', '/é', '-closed'].map(
      (end) => zk.root + end,
    );
    await outsider.transact([create(full, 'persistent'), create(empty, 'persistent')]);
    await outsider.transact([write(full, 'précis')]);
    await owner.transact([create(closed, 'persistent')]);

    const lists = Promise.all([full, missing, empty].map((path) => outsider.children(path)));
    const refused = expect(outsider.children(closed)).rejects.toThrow(/denies access.*-closed/);
    const nodes = Promise.all([full, missing, empty].map((path) => outsider.read(path)));
    expect(await lists).toEqual([['é'], [], []]);
    expect(await nodes).toMatchObject([
      { version: 1, data: 'précis', numChildren: 1 },
      undefined,
      { version: 0, data: '', numChildren: 0 },
    ]);
    await refused;
  });

  it('holds, lists and frees 1,000 of the longest keys, past every limit of 1 MiB', async () => {
    const [a, b] = [await zk.instance(), await zk.instance()];
    const keys = numbered(1000, '€'.repeat(340));
    await a.withLock(keys, async () => {
      expect((await b.list()).map(({ key }) => key)).toEqual(keys.toSorted());
    });
    expect(await b.list()).toEqual([]);
    expect(a.seen.map(({ type }) => type)).not.toContain('store-down');
  });
});
