// Where the store ties tickets, a call on several keys stands by until its process has no other use for them.
import { expect, it, onTestFinished } from 'vitest';
import { sleep } from '../../lib/base/time.js';
import { type LockStore, MemoryStore, type TicketRequest } from '../../lib/index.js';
import { SimulatedClock } from '../simulation/clock.js';
import { TiedSets } from '../simulation/tied-sets.js';
import { openInstance } from '../support/instance.js';

async function setUp() {
  const clock = new SimulatedClock();
  onTestFinished(() => clock.timeline.stop());
  const sent: TicketRequest[] = [];
  const store: LockStore = {
    async connect(context) {
      const connection = await new MemoryStore(clock).connect(context);
      const send = (requests: readonly TicketRequest[]) => {
        sent.push(...requests);
        return connection.send(requests);
      };
      return { ...connection, send, tiesTickets: true };
    },
  };
  const locks = await openInstance(store, {}, { clock });
  const order: string[] = [];
  const call = (keys: string, name = keys, wait = 10_000) =>
    locks.withLock(
      keys.split(''),
      () => (order.push(name), sleep(clock, 1)),
      locks.settings({ wait }),
    );
  return { clock, locks, sent, order, call };
}

it('keeps no key from others while it waits for another', async () => {
  const { locks, order, call } = await setUp();
  const holder = await locks.acquire('b');
  const waiting = call('ab');
  await call('ac');
  await holder.release();
  await waiting;
  expect(order).toEqual(['ac', 'ab']);
});

it('stays behind the earlier calls for any of its keys', async () => {
  const { order, call } = await setUp();
  await Promise.all([call('b', 'one'), call('b', 'two'), call('b', 'three'), call('ab')]);
  expect(order).toEqual(['one', 'two', 'three', 'ab']);
});

it('stays ahead of a call with the same keys that is too impatient to stand by', async () => {
  const { locks, order, call } = await setUp();
  const holder = await locks.acquire('b');
  const calls = [call('ab', 'first'), call('ba', 'second', 600), call('ab', 'third')];
  await holder.release();
  await Promise.all(calls);
  expect(order).toEqual(['first', 'second', 'third']);
});

it('is passed by only so many later calls', async () => {
  const { order, call } = await setUp();
  const loop = async () => {
    while (!order.includes('ab')) await call('a');
  };
  await Promise.all([loop(), loop(), call('ab')]);
  expect(order.indexOf('ab')).toBeLessThan(20);
});

it('shows as a waiter once it has stood by for half a second', async () => {
  const { clock, locks, call } = await setUp();
  const holder = await locks.acquire('b');
  const waiting = call('ab');
  await sleep(clock, 550);
  expect((await locks.inspect('a')).holders).toHaveLength(1);
  await holder.release();
  await waiting;
});

it('is skipped while one key is what every call waits for', async () => {
  const { sent, call } = await setUp();
  const others = Array.from({ length: 60 }, (_, index) => String.fromCharCode(256 + index));
  await Promise.all(others.map((other) => call(`h${other}`)));
  const tied = sent.filter(({ tie }) => tie).map(({ ticket }) => ticket.key);
  expect(tied).toContain(others[0]);
  expect(tied).not.toContain(others.at(-1));
});

it('names the busy key, and not the first, when a stall ends the wait of tied tickets', async () => {
  const clock = new SimulatedClock();
  onTestFinished(() => clock.timeline.stop());
  const [memory, sets] = [new MemoryStore(clock), new TiedSets(() => clock.now())];
  const store: LockStore = {
    async connect(context) {
      const connection = await memory.connect(context);
      const sender = { connection, notify: context.notify.bind(context), expires: Infinity };
      return { ...connection, send: (requests) => sets.send(requests, sender), tiesTickets: true };
    },
  };
  const [here, there] = [
    await openInstance(store, {}, { clock }),
    await openInstance(store, {}, { clock }),
  ];
  await there.acquire('b');
  const call = here.acquire(['a', 'b'], here.settings({ wait: 1000 }));
  await sleep(clock, 10);
  clock.block(1100);
  await expect(call).rejects.toMatchObject({ name: 'LockBusyError', key: 'b' });
});
