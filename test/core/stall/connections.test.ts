import { setTimeout as sleep } from 'node:timers/promises';
import { expect, it, onTestFinished } from 'vitest';
import type { StoreContext } from '../../../lib/index.js';
import { resolveStore } from '../../../lib/stores/resolve-store.js';
import { startPostgres } from '../../servers/postgres.js';
import { startQuorum } from '../../servers/redis.js';
import { started } from './fixture.js';

const ticket = { id: 'main_1', key: 'k', limit: 1 };

async function connect(url: string, owner: string, context: Partial<StoreContext> = {}) {
  const store = await resolveStore(url);
  const usual = { namespace: 'lock', ttl: 2000, timeout: 5000, notify() {}, recheck() {} };
  const connection = await store.connect({ ...usual, owner, ...context });
  onTestFinished(() => connection.close());
  await connection.ping();
  return connection;
}

it("really renews a SQL ticket in the thread's first batch, though its owner's first batch queued it", async () => {
  const { url } = await started(startPostgres());
  const main = await connect(url, 'main');
  const thread = await connect(url, 'thread', { renewsOnly: true, ttl: 60_000 });
  const [granted] = await main.send([{ action: 'queue', ticket }]);
  expect(await thread.send([{ action: 'renew', ticket }])).toEqual([granted]);
  await sleep(2100);
  expect(await main.inspect('k')).toMatchObject([{ id: ticket.id }]);
});

it("renews a quorum's ticket under the id that a tie gave it, and never puts it back", async () => {
  const { url, nodes } = await started(startQuorum());
  const main = await connect(url, 'main', { ttl: 60_000 });
  const thread = await connect(url, 'thread', { renewsOnly: true });
  const blocker = { ...ticket, id: 'other_1' };
  const members = await Promise.all(
    nodes
      .slice(1)
      .map(({ port }) =>
        connect(`redis://127.0.0.1:${port}?throwaway=true`, 'other', { ttl: 60_000 }),
      ),
  );
  const queue = async () => (await main.send([{ action: 'queue', ticket }]))[0] as any;

  for (const member of members) await member.send([{ action: 'queue', ticket: blocker }]);
  await expect
    .poll(() => queue().then(() => members[0].inspect('k')))
    .toContainEqual(expect.objectContaining({ id: expect.stringMatching(/^main_1r/) }));
  for (const member of members) await member.send([{ action: 'remove', ticket: blocker }]);
  await expect.poll(queue).toMatchObject({ state: 'granted' });
  const { token, storedAs } = await queue();

  const renewal = [{ action: 'renew', ticket: { ...ticket, id: storedAs }, token }] as const;
  expect(await thread.send(renewal)).toEqual([{ state: 'granted', token }]);
  await main.send([{ action: 'remove', ticket }]);
  await expect.poll(() => thread.send(renewal)).not.toMatchObject([{ state: 'granted' }]);
  expect(await main.inspect('k')).toEqual([]);
});
