import { expect, it } from 'vitest';
import { LockConfigError } from '../../lib/base/errors.js';
import { markTick } from '../../lib/patterns/cron/leader-tick.js';
import { fleet } from './fixture.js';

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
