// A call on several busy keys ties its tickets, and the script grants them together.
import fc from 'fast-check';
import { afterAll, beforeAll, expect, it, onTestFinished, vi } from 'vitest';
import type { Ticket, TicketRequest, TicketStatus } from '../../../lib/index.js';
import { RedisStore } from '../../../lib/stores/redis/index.js';
import { untilEmpty } from '../../core/fixture.js';
import { redisCommand, startRedis } from '../../servers/redis.js';
import type { Deployment } from '../../servers/server-process.js';
import { open } from './fixture.js';

const OWNER = 'host_1_0123456789ab';

let redis: Deployment;
beforeAll(async () => void (redis = await startRedis()));
afterAll(() => redis.stop());

let serial = 0;

/** A connection, and the tokens that its answers and notices have told of. */
async function setUp() {
  const namespace = `tied${++serial}`;
  const tokens = new Map<string, number>();
  const notify = (id: string, status: TicketStatus) => {
    if (status.state === 'granted') tokens.set(id, status.token);
  };
  const context = { namespace, ttl: 60_000, timeout: 5000, owner: OWNER, notify, recheck() {} };
  const connection = await new RedisStore({ url: redis.url }).connect(context);
  onTestFinished(() => connection.close());
  await connection.ping();

  const send = async (action: TicketRequest['action'], tickets: Ticket[], more = {}) => {
    const statuses = await connection.send(tickets.map((ticket) => ({ action, ticket, ...more })));
    tickets.forEach(({ id }, index) => notify(id, statuses[index]));
    return statuses.map(({ state }) => state);
  };
  const queue = async (keys: string, more = {}, limit = 1) => {
    const tickets = keys.split('').map((key) => ({ id: `${OWNER}_${++serial}`, key, limit }));
    await send('queue', tickets, { tie: keys.length > 1 ? {} : undefined, ...more });
    return tickets;
  };
  const held = (tickets: Ticket[]) =>
    tickets.flatMap(({ id, key }) => (tokens.has(id) ? key : [])).join('');
  const untilHeld = (tickets: Ticket[]) =>
    vi.waitUntil(() => held(tickets).length === tickets.length, { interval: 1, timeout: 5000 });
  const fields = async () =>
    Number(await redisCommand(redis.nodes[0], 'HLEN', `${namespace}:locks`)) - 1;
  return { send, queue, held, untilHeld, tokens, fields };
}

it('grants a set nothing until all of its keys are free, and lets others use them meanwhile', async () => {
  const { send, queue, held, untilHeld, tokens } = await setUp();
  const holder = await queue('b');
  const set = await queue('abc');
  const passer = await queue('a', { ifFree: true });
  expect([held(set), held(passer)]).toEqual(['', 'a']);

  await send('remove', holder);
  const second = await queue('c');
  expect([held(set), held(second)]).toEqual(['', 'c']);
  await send('remove', [...passer, ...second]);
  await untilHeld(set);
  expect(tokens.get(set[0].id)).toBeGreaterThan(tokens.get(passer[0].id)!);
});

it('lets no set pass an ordinary ticket', async () => {
  const { send, queue, held, untilHeld } = await setUp();
  const holder = await queue('ab');
  const ordinary = await queue('b');
  const set = await queue('ab');
  await send('remove', holder);
  await untilHeld(ordinary);
  expect(held(set)).toBe('');
});

it('lets a tied ticket be passed eight times at most', async () => {
  const { send, queue, held, untilHeld } = await setUp();
  await queue('b');
  const [first] = await queue('ab');
  for (let pass = 0; pass < 8; pass++) {
    const passer = await queue('a');
    expect(held(passer)).toBe('a');
    await send('remove', passer);
  }
  await untilHeld([first]);
});

it('unties a ticket when its owner asks again, or when a reader joins its queue', async () => {
  const { send, queue, untilHeld } = await setUp();
  await queue('c');
  const [first, second] = await queue('abc');
  expect(await send('renew', [first], { waiting: true })).toEqual(['granted']);
  await queue('b', {}, Infinity);
  await untilHeld([second]);
});

const steps = fc.array(
  fc.oneof(
    fc.record({ keys: fc.subarray(['a', 'b', 'c', 'd'], { minLength: 1, maxLength: 3 }) }),
    fc.record({ end: fc.nat(3) }),
    fc.record({ end: fc.nat(), asksFirst: fc.boolean() }),
  ),
  { minLength: 20, maxLength: 50 },
);

it('gives a key to one ticket at a time, with growing tokens, and leaves nothing', async () => {
  const { send, queue, tokens, fields } = await setUp();
  const property = fc.asyncProperty(steps, async (script) => {
    const calls: Ticket[][] = [];
    const latest = new Map<string, number>();
    const end = async (index: number, asksFirst = false) => {
      const [tickets = []] = calls.splice(index, 1);
      if (tickets.length === 0) return;
      if (asksFirst) await send('renew', tickets, { waiting: true });
      for (const { id, key } of tickets.filter((ticket) => tokens.has(ticket.id))) {
        const holders = calls.flat().filter((other) => other.key === key && tokens.has(other.id));
        expect(holders).toEqual([]);
        expect(tokens.get(id)).toBeGreaterThan(latest.get(key) ?? 0);
        latest.set(key, tokens.get(id)!);
      }
      expect(await send('remove', tickets)).toEqual(tickets.map(() => 'removed'));
    };
    for (const step of script) {
      if ('keys' in step) calls.push(await queue(step.keys.join('')));
      else await end(step.end % (calls.length || 1), 'asksFirst' in step && step.asksFirst);
    }
    while (calls.length > 0) await end(0, true);
    expect(await fields()).toBe(0);
  });
  await fc.assert(property, { seed: 20_270_102, numRuns: 30 });
});

it("keeps a waiting call's larger key open to its own process and to others", async () => {
  const [a, b] = [await open(redis.url), await open(redis.url)];
  const holder = await b.acquire('from');
  const send = vi.spyOn(a.redis, 'send');
  const transfer = a.withLock(['from', 'to'], () => 'sent');
  await vi.waitUntil(() => send.mock.settledResults[0]?.type === 'fulfilled', { interval: 1 });
  for (const locks of [b, a]) await locks.withLock('to', () => {}, locks.settings({ wait: 0 }));
  await holder.release();
  expect(await transfer).toBe('sent');
  await untilEmpty(a);
});

it('queues afresh when the answer about a tied ticket is missing, as its token may be old', async () => {
  const locks = await open(redis.url);
  const real = locks.redis.send.bind(locks.redis);
  const send = vi.spyOn(locks.redis, 'send').mockImplementationOnce(async (requests) => {
    await real(requests);
    throw new Error('connection reset');
  });
  await locks.withLock(['x', 'y'], () => {});
  const queued = send.mock.calls.flat(2).filter(({ action }) => action === 'queue');
  const tied = queued.filter(({ tie }) => tie).map(({ ticket }) => ticket.id);
  expect(tied).toHaveLength(2);
  expect(queued.filter(({ ticket }) => tied.includes(ticket.id))).toHaveLength(2);
});

it('serves a set whose keys are never free together, as single calls keep them busy', async () => {
  const [a, b] = [await open(redis.url), await open(redis.url)];
  let done = false;
  const loops = [a, a, b, b].flatMap((locks) =>
    ['p', 'q'].map(async (key) => {
      while (!done) await locks.withLock(key, () => new Promise(setImmediate));
    }),
  );
  await a.withLock(['p', 'q'], () => (done = true)).finally(() => (done = true));
  await Promise.all(loops);
  await untilEmpty(a);
});
