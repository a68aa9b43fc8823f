// A queue of more than 64 tickets is spread over several fields, behind a summary.
import fc from 'fast-check';
import { afterAll, beforeAll, expect, it, onTestFinished } from 'vitest';
import type { Ticket, TicketRequest } from '../../../lib/index.js';
import { countGranted } from '../../../lib/core/store/grant-rule.js';
import { RedisStore } from '../../../lib/stores/redis/index.js';
import { ContractFixture } from '../../../lib/testing/contract-fixture.js';
import { redisCommand, startRedis } from '../../servers/redis.js';
import type { Deployment } from '../../servers/server-process.js';

let redis: Deployment;
beforeAll(async () => void (redis = await startRedis()));
afterAll(() => redis.stop());

let serial = 0;
const tickets = (count: number, limit: number, key = 'k'): Ticket[] =>
  Array.from({ length: count }, () => ({ id: `host_1_0123456789ab_${++serial}`, key, limit }));

async function setUp() {
  const fixture = new ContractFixture(new RedisStore({ url: redis.url }), 0);
  onTestFinished(() => fixture.close());
  const hash = `${fixture.namespace}:locks`;
  const connect = async (ttl?: number) => {
    const { connection } = await fixture.raw(ttl);
    const send = async (action: TicketRequest['action'], some: Ticket[]) =>
      some.length === 0 ? [] : connection.send(some.map((ticket) => ({ action, ticket })));
    return { connection, send };
  };
  const fields = async () => Number(await redisCommand(redis.nodes[0], 'HLEN', hash)) - 1;
  return { ...(await connect()), connect, fields };
}

const steps = fc.array(
  fc.record({
    action: fc.constantFrom('queue', 'queue', 'remove', 'remove', 'renew'),
    count: fc.constantFrom(1, 1, 2, 30, 70),
    limit: fc.constantFrom(1, 40, 100, 100, Infinity, Infinity),
    pick: fc.oneof(fc.constant(0), fc.nat()),
  }),
  { minLength: 6, maxLength: 14 },
);

it('follows the grant rule as it grows and shrinks', async () => {
  const { connection, send, fields } = await setUp();
  let spread = 0;
  const property = fc.asyncProperty(steps, async (script) => {
    let queue: Ticket[] = [];
    const stateOf = (ticket: Ticket) =>
      queue.indexOf(ticket) < countGranted(queue) ? 'granted' : 'waiting';
    for (const { action, count, limit, pick } of script) {
      const some =
        action === 'queue'
          ? tickets(count, limit)
          : queue.slice(pick % (queue.length || 1)).slice(0, count);
      if (action === 'remove') {
        queue = queue.filter((ticket) => !some.includes(ticket));
        expect(await send(action, some)).toEqual(some.map(() => ({ state: 'removed' })));
      } else {
        if (action === 'queue') queue.push(...some);
        expect((await send(action, some)).map(({ state }) => state)).toEqual(some.map(stateOf));
      }
      const stored = await connection.inspect('k');
      expect(stored.map(({ id, state }) => [id, state])).toEqual(
        queue.map((one) => [one.id, stateOf(one)]),
      );
      spread += Number((await fields()) > 1);
    }
    await send('remove', queue);
    expect(await fields()).toBe(0);
  });
  await fc.assert(property, { seed: 20_270_103, numRuns: 25 });
  expect(spread).toBeGreaterThan(30);
});

it('drops tickets that expire, and is swept away when all have', async () => {
  const { send, connect, fields } = await setUp();
  const brief = await connect(400);
  await brief.send('queue', [...tickets(100, 1), ...tickets(100, 1, 'abandoned')]);
  const lasting = tickets(100, 1);
  expect((await send('queue', lasting)).at(-1)).toEqual({ state: 'waiting', pollAfter: 15_000 });
  await expect.poll(() => send('renew', [lasting[0]])).toMatchObject([{ state: 'granted' }]);
  await send('remove', lasting);
  await expect.poll(fields).toBe(0);
});

it('is listed as one key, and keeps a reservation and a forced release', async () => {
  const { connection, send } = await setUp();
  const [first, second, ...rest] = tickets(100, 1);
  await send('queue', [first, second, ...rest]);
  const { ends } = (await connection.reservations!.extend(first, 600_000)) as { ends: number };
  const listed = [];
  for await (const page of connection.list('')) listed.push(...page);
  expect(listed.map(({ key, tickets }) => [key, tickets.length, tickets[0].reservedUntil])).toEqual(
    [['k', 100, ends]],
  );
  expect(await connection.reservations!.shorten(first, ends, 0)).toBe(true);
  expect(await connection.revoke('k')).toBe(1);
  expect(await send('renew', [second, rest[0]])).toEqual([
    { state: 'revoked' },
    { state: 'waiting' },
  ]);
});
