import { setTimeout as sleep } from 'node:timers/promises';
import { expect, it, vi } from 'vitest';
import { LockConfigError, LockStoreError } from '../../../lib/index.js';
import { markTick } from '../../../lib/nest/cron/leader-tick.js';
import { runOncePerTick } from '../../../lib/nest/cron/once-per-tick.js';
import { Once } from '../../../lib/patterns/once/once.js';
import { errorOf, fleet, inTransaction, slowBody } from '../../patterns/fixture.js';

it.each(['first', 'second'])(
  'gives a scheduled run to one leader, though the %s may not write records',
  async (which) => {
    const { a, b } = await fleet();
    (which === 'first' ? a : b).link.intercept = (kind, carryOut) =>
      kind === 'write' ? Promise.reject(new LockConfigError('no right')) : carryOut();
    const tick = { job: 'x:Jobs.run', time: Date.now(), next: Date.now() + 60_000 };
    const taken = [];
    for (const { locker } of [a, b]) {
      await using leadership = await locker.acquire('leader:x');
      taken.push(await markTick(locker, Object.assign(leadership, { since: 0 }), tick));
    }
    expect(taken).toEqual([true, false]);
  },
);

type Instance = Awaited<ReturnType<typeof fleet>>['a'];

const tickOf = (period: number) => ({
  job: 'Jobs.run',
  time: Date.now(),
  next: Date.now() + period,
});
const fire = (
  { locker }: Instance,
  tick: ReturnType<typeof tickOf>,
  body: (lock: any) => unknown,
) =>
  runOncePerTick(
    { locker, once: new Once(locker) },
    tick,
    body,
    locker.settings({ wait: Infinity }),
  );
const cutOff = ({ link }: Instance) =>
  (link.intercept = () => Promise.reject(new Error('refused')));

it('takes over a run that crashes after the next tick was due', async () => {
  const { a, b } = await fleet({ ttl: 600 });
  const tick = tickOf(400);
  const { body, begun, finish } = slowBody<void>();
  const crashed = errorOf(fire(a, tick, body));
  await begun;
  const takingOver = fire(b, tick, () => 'taken over');
  await sleep(450);
  cutOff(a);
  expect(await takingOver).toBe('taken over');
  finish();
  await crashed;
});

it('takes over a crashed run although the next tick falls due as it does so', async () => {
  const { a, b } = await fleet({ ttl: 1000 });
  const tick = tickOf(1400);
  const { body, begun, finish } = slowBody<void>();
  const crashed = errorOf(fire(a, tick, body));
  await begun;
  cutOff(a);
  expect(await fire(b, tick, () => 'taken over')).toBe('taken over');
  finish();
  await crashed;
});

it('counts a run that throws in a transaction, which then rolls back', async () => {
  const { a, b } = await fleet();
  const tick = tickOf(60_000);
  const body = vi.fn(() => Promise.reject('broken'));
  expect(await errorOf(inTransaction(() => fire(a, tick, body)))).toBe('broken');
  await fire(b, tick, body);
  expect(body).toHaveBeenCalledOnce();
});

it('stops waiting out an outage when the next tick is due', async () => {
  const { a } = await fleet();
  const body = vi.fn();
  cutOff(a);
  expect(await errorOf(fire(a, tickOf(100), body))).toBeInstanceOf(LockStoreError);
  expect(body).not.toHaveBeenCalled();
});

it('runs a tick whose next is too far off for a timer', async () => {
  const { a, b } = await fleet();
  const tick = tickOf(365 * 86_400_000);
  const body = vi.fn(() => sleep(150));
  await Promise.all([fire(a, tick, body), fire(b, tick, body)]);
  expect(body).toHaveBeenCalledOnce();
});

it('keeps a new leader from a tick whose mark, for want of records, may have expired', async () => {
  const { a } = await fleet({ ttl: '1m' });
  a.link.intercept = (kind, carryOut) =>
    kind === 'read' ? Promise.reject(new LockConfigError('no right')) : carryOut();
  const leader = Object.assign(await a.locker.acquire('leader:x'), { since: Date.now() });
  const tick = { ...tickOf(86_400_000), time: Date.now() - 61_000 };
  expect(await errorOf(markTick(a.locker, leader, tick))).toBeInstanceOf(LockStoreError);
  expect(await markTick(a.locker, leader, tickOf(86_400_000))).toBe(true);
  await leader.release();
});
