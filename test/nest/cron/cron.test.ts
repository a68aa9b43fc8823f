import { once as event } from 'node:events';
import { Global, Injectable, Module } from '@nestjs/common';
import { Cron, type CronOptions, ScheduleModule, SchedulerRegistry } from '@nestjs/schedule';
import { CronJob, CronTime } from 'cron';
import { afterEach, beforeEach, describe, expect, it, vi } from 'vitest';
import {
  LeaderOnly,
  LockConfigError,
  Locked,
  LockService,
  type LockStore,
  MemoryStore,
  Once,
} from '../../../lib/index.js';
import { FlakyStore, gate, startApp } from '../app.js';

// The scheduler runs on fake timers, and the locks on real ones. Instances that are started one
// after another, each at a time of its own, stand for machines whose clocks differ.
beforeEach(() => void vi.useFakeTimers({ toFake: ['Date', 'setTimeout', 'clearTimeout'] }));
afterEach(() => void vi.useRealTimers());

function job(decorator: MethodDecorator, expression: string | Date, options?: CronOptions) {
  const shared = new MemoryStore();
  const state = { runs: 0, body: async (): Promise<void> => {} };
  const calls: Promise<unknown>[] = [];
  const track: MethodDecorator = (_target, _property, descriptor: PropertyDescriptor) => {
    const method = descriptor.value;
    descriptor.value = function (...args: unknown[]) {
      calls.push(method.apply(this, args));
      return calls.at(-1);
    };
  };

  @Injectable()
  class Jobs {
    @Cron(expression, options)
    @track
    @decorator
    async run() {
      state.runs++;
      await state.body();
    }
  }

  const start = async (time: number, store: LockStore = shared, schedulers = 1) => {
    vi.setSystemTime(time);
    const imports = Array.from({ length: schedulers }, () => ScheduleModule.forRoot());
    const metadata = { imports, providers: [Jobs] };
    const started = await startApp(metadata, { store, ttl: 300 });
    return { ...started, jobs: started.app.get(Jobs) };
  };
  const settled = () => Promise.allSettled(calls.splice(0));
  /** Starts an instance just before `time`, lets its timer fire `late`, and shuts it down. */
  const visit = async (time: number, late = 0) => {
    const { close } = await start(time - 300);
    vi.setSystemTime(Date.now() + late);
    vi.advanceTimersByTime(300);
    expect(await settled()).toMatchObject([{ status: 'fulfilled' }]);
    await close();
  };
  return { state, shared, start, settled, visit };
}

const at = Date.parse;
const THREE = at('2030-01-01T03:00:00Z');
const DAY = 86_400_000;

describe.each([
  ['@Once()', () => Once() as MethodDecorator],
  ['@LeaderOnly', () => LeaderOnly('jobs') as MethodDecorator],
])('%s on a @Cron method', (_name, decorator) => {
  it.each([
    ['0 3 * * *', { timeZone: 'UTC' }, THREE, DAY, 20 * 60_000],
    ['* * * * * *', {}, THREE, 1000, 500],
    ['30 8 * * *', { timeZone: 'Asia/Kolkata' }, THREE, DAY, 5000],
    ['0 22 * * *', { utcOffset: -300 }, THREE, DAY, 5000],
    ['30 2 * * *', { timeZone: 'Europe/Berlin' }, at('2030-03-31T01:00:00Z'), 84_600_000, 5000],
    ['30 2 * * *', { timeZone: 'Europe/Berlin' }, at('2030-10-26T00:30:00Z'), DAY, 5000],
  ])(
    'runs %s %j once across a deploy, and again next time',
    async (cron, zone, time, period, late) => {
      const { state, visit } = job(decorator(), cron, zone);
      await visit(time);
      await visit(time);
      await visit(time, late);
      expect(state.runs).toBe(1);
      await visit(time + period, late);
      await visit(time + period);
      expect(state.runs).toBe(2);
    },
  );

  it.each([0, 20_000])('runs once with two schedulers that fire %i ms late', async (late) => {
    const { state, shared, start, settled } = job(decorator(), '0 * * * * *');
    const { jobs } = await start(THREE - 300, shared, 2);
    vi.setSystemTime(Date.now() + late);
    vi.advanceTimersByTime(300);
    expect([(await settled()).length, state.runs]).toEqual([2, 1]);
    vi.advanceTimersByTime(60_000 - late);
    expect([(await settled()).length, state.runs]).toEqual([2, 2]);
    vi.advanceTimersByTime(30_000);
    await jobs.run();
    expect(state.runs).toBe(3);
  });

  it('runs a call that a global module makes in onApplicationBootstrap', async () => {
    let runs = 0;
    @Injectable()
    class Jobs {
      onApplicationBootstrap() {
        return this.run();
      }

      @Cron('0 3 * * *')
      @decorator()
      async run() {
        runs++;
      }
    }
    @Global()
    @Module({ providers: [Jobs] })
    class Shared {}
    @Module({ imports: [ScheduleModule.forRoot()] })
    class Scheduling {}
    await startApp({ imports: [Shared, Scheduling] });
    expect(runs).toBe(1);
  });

  it('runs a job for one date once', async () => {
    const { state, visit } = job(decorator(), new Date(THREE));
    await visit(THREE);
    await visit(THREE, 7000);
    expect(state.runs).toBe(1);
  });

  it.each([{ name: 'job' }, {}])('follows a changed schedule of a job with %j', async (options) => {
    const { state, start, settled } = job(decorator(), '0 3 * * *', options);
    const { app } = await start(THREE);
    const [[, scheduled]] = app.get(SchedulerRegistry).getCronJobs();
    scheduled.setTime(new CronTime('* * * * * *'));
    for (const runs of [1, 2, 3]) {
      vi.advanceTimersByTime(1000);
      await settled();
      expect(state.runs).toBe(runs);
    }
  });

  it('runs once with an empty time zone, as from an unset variable', async () => {
    const { state, visit } = job(decorator(), '0 * * * * *', { timeZone: '' });
    await visit(THREE);
    await visit(THREE);
    expect(state.runs).toBe(1);
  });

  it('counts a run that throws, and gives the error to its own instance alone', async () => {
    const { state, start, settled } = job(decorator(), '0 * * * * *');
    state.body = () => Promise.reject(new Error('broken'));
    for (const _ of [1, 2, 3]) await start(THREE - 300);
    vi.advanceTimersByTime(300);
    const failed = (await settled()).filter(({ status }) => status === 'rejected');
    expect([state.runs, failed]).toMatchObject([1, [{ reason: { message: 'broken' } }]]);
  });

  it('runs only the latest of the ticks that it missed in an outage', async () => {
    const { state, shared, start, settled } = job(decorator(), '*/5 * * * * *');
    const link = new FlakyStore(shared);
    await start(THREE - 300, link);
    link.down = true;
    vi.advanceTimersByTime(353_300);
    link.down = false;
    const skipped = (await settled()).filter(({ status }) => status === 'rejected');
    expect([state.runs, skipped.length]).toEqual([1, 70]);
    expect(String(skipped[0].reason)).toContain('skips the scheduled run');
  });

  it('fails a call whose job cannot be found', async () => {
    const { state, start, settled } = job(decorator(), '0 3 * * *');
    const { app, jobs } = await start(THREE);
    const registry = app.get(SchedulerRegistry);
    const [unnamed] = registry.getCronJobs().keys();
    registry.deleteCronJob(unnamed);
    const onTick = () => jobs.run().catch(() => {});
    registry.addCronJob('other', CronJob.from({ cronTime: '* * * * * *', onTick, start: true }));
    vi.advanceTimersByTime(1000);
    const reason = { message: expect.stringContaining('not in the SchedulerRegistry') };
    expect([await settled(), state.runs]).toMatchObject([[{ reason }], 0]);
  });

  it.each([
    ['no scheduler', []],
    ['cron jobs turned off', [ScheduleModule.forRoot({ cronJobs: false })]],
    ['a scheduler that has yet to start', [ScheduleModule.forRoot()]],
  ])('runs a direct call with %s', async (situation, imports) => {
    let runs = 0;
    const early = situation.includes('yet');
    @Injectable()
    class Jobs {
      async onModuleInit() {
        if (early) await this.run();
      }

      @Cron('0 3 * * *')
      @decorator()
      async run() {
        runs++;
      }
    }
    const { app } = await startApp({ imports, providers: [Jobs] });
    if (!early) await app.get(Jobs).run();
    expect(runs).toBe(1);
  });

  it("runs a call from the application's own code, and the scheduled run all the same", async () => {
    const { state, start, settled } = job(decorator(), '0 3 * * *', { timeZone: 'UTC' });
    const { jobs } = await start(THREE - 60_000);
    await jobs.run();
    vi.advanceTimersByTime(60_000);
    await settled();
    vi.advanceTimersByTime(60_000);
    await jobs.run();
    await jobs.run();
    expect(state.runs).toBe(4);
  });
});

describe.each([
  ['@Once()', (options: object) => Once(options) as MethodDecorator],
  ['@LeaderOnly', (options: object) => LeaderOnly('jobs', options) as MethodDecorator],
])('two jobs with %s', (_name, decorator) => {
  function tasks(ran: string[], options = {}) {
    @Injectable()
    class TasksService {
      tenant = 'own';

      @Cron('0 * * * * *')
      @decorator(options)
      async handleCron() {
        ran.push(this.tenant);
      }
    }
    return TasksService;
  }
  const inTwoModules = (ran: string[], options = {}) =>
    [tasks(ran), tasks(ran, options)].map((provider) => {
      @Module({ providers: [provider] })
      class Feature {}
      return Feature;
    });
  const fromFactories = (Tasks: any) =>
    ['a', 'b'].map((tenant) => ({
      provide: tenant,
      useFactory: () => Object.assign(new Tasks(), { tenant }),
    }));
  const start = (imports: any[], providers: any[] = []) => {
    vi.setSystemTime(THREE - 300);
    return startApp({ imports: [ScheduleModule.forRoot(), ...imports], providers });
  };

  it('fail start-up if their classes have one name, or one class is provided twice', async () => {
    await expect(start(inTwoModules([]))).rejects.toThrow(
      /both have the key.*TasksService.handleCron/,
    );
    await expect(start([], fromFactories(tasks([])))).rejects.toThrow(
      'two providers have this job',
    );
  });

  it('each get their tick once they have names', async () => {
    const ran: string[] = [];
    const named = tasks(ran, { name: (provider: any) => `sync:${provider.tenant}` });
    const alias = { provide: 'alias', useExisting: 'a' };
    await start(inTwoModules(ran, { name: 'second' }), [...fromFactories(named), alias]);
    vi.advanceTimersByTime(300);
    vi.useRealTimers();
    vi.setSystemTime(THREE);
    await expect.poll(() => ran.toSorted()).toEqual(['a', 'b', 'own', 'own']);
  });

  it.each(['', 7, () => undefined])('cannot be named %s', async (name) => {
    await expect(async () => start([], [tasks([], { name })])).rejects.toThrow('"name"');
  });
});

describe('@Once() on a @Cron method', () => {
  it('runs on another instance when the first dies in the middle', async () => {
    const { state, shared, start, settled } = job(Once() as MethodDecorator, '0 3 * * *', {
      timeZone: 'UTC',
    });
    const doomed = new FlakyStore(shared);
    await start(THREE - 100, doomed);
    const takenOver = gate();
    state.body = async () => {
      if (state.runs === 2) return takenOver.open();
      doomed.down = true;
      await start(THREE - 100);
      vi.advanceTimersByTime(100);
      await takenOver.opened;
    };
    vi.advanceTimersByTime(100);
    await takenOver.opened;
    await settled();
    expect(state.runs).toBe(2);
  });

  it('runs a direct call just before and just after a scheduled run', async () => {
    const { state, start, settled } = job(Once() as MethodDecorator, '0 3 * * *', {
      timeZone: 'UTC',
    });
    const { jobs } = await start(THREE - 1000);
    await jobs.run();
    vi.advanceTimersByTime(1000);
    await settled();
    await jobs.run();
    expect(state.runs).toBe(3);
  });

  it('runs once for scheduled calls that another decorator held back together', async () => {
    const mayGo = gate();
    const heldBack: MethodDecorator = (target, property, descriptor: PropertyDescriptor) => {
      (Once() as MethodDecorator)(target, property, descriptor);
      const method = descriptor.value;
      descriptor.value = function (...args: unknown[]) {
        return mayGo.opened.then(() => method.apply(this, args));
      };
    };
    const { state, start, settled } = job(heldBack, '* * * * * *');
    for (const _ of [1, 2]) await start(THREE - 300);
    vi.advanceTimersByTime(1300);
    mayGo.open();
    expect([(await settled()).length, state.runs]).toEqual([4, 1]);
  });

  it('runs each direct call that has arguments', async () => {
    const { state, start } = job(Once() as MethodDecorator, '0 3 * * *', { timeZone: 'UTC' });
    const { jobs } = await start(THREE + 60_000);
    vi.setSystemTime(THREE + 1000);
    await Promise.all(['north', 'south'].map((region) => (jobs as any).run(region)));
    expect(state.runs).toBe(2);
  });
});

describe('maxHold above @Locked', () => {
  it.each([
    ['@Once()', Once({ maxHold: 50 })],
    ['@Once with a key', Once('report', { keep: '1m', maxHold: 50 })],
    ['another @Locked', Locked('report', { maxHold: 50 })],
  ])("on %s aborts the job's signal, and the inner key stays held", async (_, outer) => {
    vi.useRealTimers();
    const [told, mayEnd] = [gate<unknown>(), gate()];
    @Injectable()
    class Jobs {
      constructor(private readonly locks: LockService) {}

      @Cron('0 3 * * *')
      @(outer as MethodDecorator)
      @Locked('reports', { wait: 0, ifBusy: 'skip' })
      async run() {
        const { signal } = this.locks.current()!;
        await event(signal, 'abort', { signal: AbortSignal.timeout(5000) }).catch(() => {});
        told.open(signal.reason);
        await mayEnd.opened;
      }
    }
    const { app, isHeld } = await startApp({ providers: [Jobs] });
    const outcome = app
      .get(Jobs)
      .run()
      .catch((error: unknown) => error);
    expect(await told.opened).toMatchObject({ reason: 'max-hold' });
    expect(await isHeld('reports')).toBe(true);
    mayEnd.open();
    expect(await outcome).toMatchObject({ reason: 'max-hold' });
  });

  it('keeps the result of a body that never took the signal', async () => {
    vi.useRealTimers();
    const body = vi.fn(() => new Promise((resolve) => setTimeout(resolve, 60, 'whole')));
    @Injectable()
    class Jobs {
      @Once('report', { keep: '1m', maxHold: 50 })
      @Locked('reports')
      async run() {
        return body();
      }
    }
    const jobs = (await startApp({ providers: [Jobs] })).app.get(Jobs);
    await expect(jobs.run()).rejects.toMatchObject({ reason: 'max-hold' });
    expect([await jobs.run(), body.mock.calls.length]).toEqual(['whole', 1]);
  });
});

it('runs a job whose name has a word that a key of once must not have', async () => {
  const { state, visit } = job(Once({ name: 'purge-undefined' }) as MethodDecorator, '0 * * * * *');
  await visit(THREE);
  expect(state.runs).toBe(1);
});

it('fails start-up for @Once() with neither a key nor a @Cron', async () => {
  @Injectable()
  class Jobs {
    @Once()
    async run() {}
  }
  await expect(startApp({ providers: [Jobs] })).rejects.toThrow(
    /Jobs\.run.*without a key only works on a @Cron method/,
  );
});

const deny = () => Promise.reject(new LockConfigError('no permission'));

it.each([
  ['has no records', undefined],
  ['denies its records', { read: deny, write: deny }],
])('@LeaderOnly runs each time once across a hand-over when the store %s', async (_, records) => {
  const { state, shared, start, settled } = job(LeaderOnly('jobs') as MethodDecorator, '* * * * *');
  const store: LockStore = {
    connect: async (context) => ({
      ...(await shared.connect({ ...context, ttl: 60_000 })),
      records,
    }),
  };
  for (const time of [THREE, THREE, THREE + 60_000]) {
    const { close } = await start(time - 300, store);
    vi.advanceTimersByTime(300);
    expect(await settled()).toMatchObject([{ status: 'fulfilled' }]);
    await close();
  }
  expect(state.runs).toBe(2);
});
