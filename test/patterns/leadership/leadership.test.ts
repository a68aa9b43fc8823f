import { once } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';
import { applyDecorators, Injectable } from '@nestjs/common';
import { Cron, ScheduleModule, SchedulerRegistry } from '@nestjs/schedule';
import { lastValueFrom, type Observable, of } from 'rxjs';
import { describe, expect, it, vi } from 'vitest';
import {
  type DistributedLockOptions,
  LeaderOnly,
  Locked,
  type LockHandle,
  LockLostError,
  type LockStore,
  LockStoreError,
  MemoryStore,
} from '../../../lib/index.js';
import { FlakyStore, gate, startApp } from '../../nest/app.js';

@Injectable()
class Jobs {
  @LeaderOnly('jobs')
  async run(work: () => unknown = () => 'ran') {
    return work();
  }

  @LeaderOnly('jobs')
  @Locked('jobs', { wait: 0 })
  stream(): Observable<string> {
    return of('ran');
  }
}

async function instance(store: LockStore, options: DistributedLockOptions = {}) {
  const started = await startApp({ providers: [Jobs] }, { store, ...options });
  return { ...started, jobs: started.app.get(Jobs) };
}

async function pair(options: DistributedLockOptions = {}) {
  const store = new MemoryStore();
  const link = new FlakyStore(store);
  return { a: await instance(link, options), b: await instance(store, options), link };
}

/** Work that records its terms, and lasts until its signal aborts and `windDown` has ended. */
function leader(windDown: () => unknown = () => {}) {
  const terms: LockHandle[] = [];
  const work = async (lock: LockHandle) => {
    terms.push(lock);
    await once(lock.signal, 'abort');
    await windDown();
  };
  return { terms, work, elected: (count = 1) => expect.poll(() => terms.length).toBe(count) };
}

describe('lead()', () => {
  it('hands over on stop(), but not before the function has ended', async () => {
    const { a, b } = await pair();
    const finish = gate();
    const [first, second] = [leader(() => finish.opened), leader()];
    const campaign = a.locks.lead('jobs', first.work);
    await first.elected();
    const rival = b.locks.lead('jobs', second.work);
    expect([campaign.leading, rival.leading]).toEqual([true, false]);

    const stopped = campaign.stop();
    expect(first.terms[0].signal.aborted).toBe(true);
    await sleep(30);
    expect([first.terms[0].held, second.terms.length]).toEqual([true, 0]);
    finish.open();
    await stopped;
    await second.elected();
    expect([campaign.leading, rival.leading]).toEqual([false, true]);
    expect(second.terms[0].fencingToken).toBeGreaterThan(first.terms[0].fencingToken);
  });

  it('leaves the queue when it is stopped while waiting', async () => {
    const { a, b } = await pair();
    await a.jobs.run();
    const campaign = b.locks.lead('jobs', () => {});
    const waiters = async () => (await a.locks.inspect('leader:jobs')).waiters.length;
    await expect.poll(waiters).toBe(1);
    await campaign.stop();
    await expect.poll(waiters).toBe(0);
  });

  it('stays leader after the function returns, past a module-wide maxHold', async () => {
    const { a, b } = await pair({ maxHold: 5 });
    const work = vi.fn();
    const campaign = a.locks.lead('jobs', work);
    await expect.poll(() => campaign.leading).toBe(true);
    await sleep(40);
    expect(await b.jobs.run()).toBeUndefined();
    expect(work).toHaveBeenCalledOnce();
  });

  it('aborts on loss, and campaigns again once the function has ended', async () => {
    const { a } = await pair();
    const finish = gate();
    const { terms, work, elected } = leader(() => finish.opened);
    a.locks.lead('jobs', work);
    await elected();
    await a.locks.forceRelease('leader:jobs');
    expect(terms[0].signal.reason).toBeInstanceOf(LockLostError);
    await sleep(30);
    expect(terms).toHaveLength(1);
    finish.open();
    await elected(2);
  });

  it('is told before another takes over when it is cut off, and comes back', async () => {
    const { a, b, link } = await pair({ ttl: 600 });
    const first = leader();
    a.locks.lead('jobs', first.work);
    await first.elected();
    const toldFirst = gate<boolean>();
    const rival = b.locks.lead('jobs', () =>
      toldFirst.open(!first.terms[0].held && first.terms[0].signal.aborted),
    );
    link.down = true;
    expect(await toldFirst.opened).toBe(true);
    link.down = false;
    await rival.stop();
    await first.elected(2);
  });

  it('logs a function that fails, steps down and tries again', async () => {
    const a = await instance(new MemoryStore());
    const { terms, work, elected } = leader();
    const flaky = vi.fn(work).mockRejectedValueOnce(new Error('relay broke'));
    a.locks.lead('jobs', flaky);
    await elected();
    expect([flaky.mock.calls[0][0].held, terms[0].held]).toEqual([false, true]);
    expect(a.log.join('\n')).toContain('relay broke');
  });

  it('does not log the abort that it caused', async () => {
    const a = await instance(new MemoryStore());
    const campaign = a.locks.lead('jobs', ({ signal }) => sleep(60_000, 0, { signal }));
    await expect.poll(() => campaign.leading).toBe(true);
    await campaign.stop();
    expect(a.log.join('\n')).not.toContain('failed');
  });

  it('steps down when the function releases its lock', async () => {
    const { a } = await pair();
    const { work, elected } = leader();
    a.locks.lead(
      'jobs',
      vi.fn(work).mockImplementationOnce((lock) => lock.release()),
    );
    await elected();
  });

  it('runs one function at a time for a name, also within one instance', async () => {
    const { a } = await pair();
    const [first, second] = [leader(), leader()];
    const campaign = a.locks.lead('jobs', first.work);
    a.locks.lead('jobs', second.work);
    await first.elected();
    expect(second.terms).toEqual([]);
    await campaign.stop();
    await second.elected();
  });

  it("neither runs in its caller's lock nor puts its own work in one", async () => {
    const { locks } = (await pair()).a;
    const seen: unknown[] = [];
    await locks.withLock('outer', async () => {
      const campaign = locks.lead('jobs', async ({ signal }) => {
        signal.addEventListener('abort', () => seen.push(locks.current()));
        seen.push(
          locks.current(),
          await locks.withLock('outer', () => 'entered', { wait: 0 }).catch(() => 'busy'),
        );
      });
      await expect.poll(() => seen.length).toBe(2);
      await campaign.stop();
    });
    expect(seen).toEqual([undefined, 'busy', undefined]);
  });

  it('refuses a bad name or function, and a call after shutdown', async () => {
    const { locks, close } = (await pair()).a;
    expect(() => locks.lead('', () => {})).toThrow(/must not be empty/);
    expect(() => locks.lead('jobs', undefined as never)).toThrow(/needs a function/);
    await close();
    expect(() => locks.lead('jobs', () => {})).toThrow(/shutting down/);
  });
});

describe('@LeaderOnly', () => {
  it('runs a 5 ms cron job once a tick on three skewed instances, in either decorator order', async () => {
    const store = new MemoryStore();
    const runs: number[] = [];
    const timers = [];
    for (const id of [0, 1, 2]) {
      const decorators: any[] = [
        Cron('0 0 1 1 *', { name: 'report', waitForCompletion: true }),
        LeaderOnly('reports'),
      ];
      @Injectable()
      class Reports {
        @applyDecorators(...(id % 2 ? decorators : decorators.toReversed()))
        async send() {
          runs.push(id);
          await sleep(5);
        }
      }
      const started = await startApp(
        { imports: [ScheduleModule.forRoot()], providers: [Reports] },
        { store },
      );
      timers.push({ ...started, job: started.app.get(SchedulerRegistry).getCronJob('report') });
    }
    // Each instance's tick is over before the next one's begins, which a plain lock would let through.
    for (let tick = 0; tick < 3; tick++) for (const { job } of timers) await job.fireOnTick();
    await timers.shift()!.close();
    for (let tick = 0; tick < 2; tick++) for (const { job } of timers) await job.fireOnTick();
    expect(runs).toEqual([0, 0, 0, 1, 1]);
    expect(timers[1].log.join('\n')).not.toMatch(/busy|failed/);
  });

  it('elects one of several instances that call at the same moment', async () => {
    const store = new MemoryStore();
    const all = await Promise.all([1, 2, 3].map(() => instance(store)));
    const results = await Promise.all(all.map(({ jobs }) => Promise.all([jobs.run(), jobs.run()])));
    expect(results.map(String).sort()).toEqual([',', ',', 'ran,ran']);
  });

  it('shares a name with lead(), but not with an ordinary lock', async () => {
    const { a, b } = await pair();
    expect(await lastValueFrom(a.jobs.stream())).toBe('ran');
    const { work, elected } = leader();
    a.locks.lead('jobs', work);
    await elected();
    expect([await a.jobs.run(), await lastValueFrom(b.jobs.stream())]).toEqual(['ran', undefined]);
  });

  it("keeps the leadership when a job throws, and keeps the caller's lock in the job", async () => {
    const { a, b } = await pair();
    await expect(a.jobs.run(() => Promise.reject(new Error('no')))).rejects.toThrow('no');
    expect(await b.jobs.run()).toBeUndefined();
    expect(await a.jobs.run(() => a.locks.current())).toBeUndefined();
    expect(
      await a.locks.withLock('outer', () => a.jobs.run(() => a.locks.current()?.keys)),
    ).toEqual(['outer']);
  });

  it('tells a job of a loss, rejects it, and leads again on the next call', async () => {
    const { jobs, locks } = (await pair()).a;
    const job = jobs.run(async () => {
      await locks.forceRelease('leader:jobs');
      return locks.leaderLock('jobs')?.signal.aborted;
    });
    await expect(job).rejects.toMatchObject({ reason: 'revoked', result: true });
    expect(await jobs.run()).toBe('ran');
  });

  it('does not start a job after the one before it has stalled past the lease', async () => {
    const { jobs } = (await pair({ ttl: 300, maxStall: 0 })).a;
    const stall = () => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 300);
    const next = vi.fn();
    const outcomes = await Promise.allSettled([jobs.run(stall), jobs.run(next)]);
    expect(outcomes[1]).toMatchObject({ reason: expect.any(LockLostError) });
    expect(next).not.toHaveBeenCalled();
  });

  it('on shutdown hands over as soon as the running job has finished', async () => {
    const { a, b } = await pair({ ttl: 600_000, shutdownTimeout: 600_000 });
    const [entered, finish] = [gate(), gate()];
    const job = a.jobs.run(
      () => (entered.open(), finish.opened.then(() => a.locks.withLock('x', () => 'done'))),
    );
    await entered.opened;
    const closed = a.close();
    await once(a.locks.leaderLock('jobs')!.signal, 'abort');
    await sleep(30);
    expect([await a.jobs.run(), await b.jobs.run()]).toEqual([undefined, undefined]);
    finish.open();
    expect(await job).toBe('done');
    await closed;
    expect(await b.jobs.run()).toBe('ran');
  });

  it('does not let a hung job hold up shutdown, and tells it so', async () => {
    const { a, b } = await pair({ ttl: 600_000, shutdownTimeout: 20 });
    const [entered, finish] = [gate(), gate()];
    const job = a.jobs.run(() => (entered.open(), finish.opened));
    await entered.opened;
    await a.close();
    expect(await b.jobs.run()).toBe('ran');
    finish.open();
    await expect(job).rejects.toMatchObject({ reason: 'shutdown' });
  });

  it('passes to another instance when the leader goes silent', async () => {
    const { a, b, link } = await pair({ ttl: 600 });
    await a.jobs.run();
    link.down = true;
    await expect.poll(() => b.jobs.run()).toBe('ran');
    expect(a.locks.leaderLock('jobs')?.held).not.toBe(true);
  });

  it('rides out a short outage, and fails rather than skips in a long one', async () => {
    const [patient, hasty] = [await pair(), await pair({ wait: 30 })];
    patient.link.down = hasty.link.down = true;
    const job = patient.a.jobs.run();
    await expect(hasty.a.jobs.run()).rejects.toThrow(LockStoreError);
    patient.link.down = false;
    expect(await job).toBe('ran');
  });
});
