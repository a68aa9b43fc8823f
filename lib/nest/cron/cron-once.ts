import * as v from 'valibot';
import { LockConfigError } from '../../base/errors.js';
import { FEATURE } from '../../patterns/once/entry.js';
import { type ExclusiveOptions, exclusiveOptions } from '../../patterns/options.js';
import { makeDecorator } from '../decorators/make-decorator.js';
import type { MethodCall } from '../decorators/method-call.js';
import { type BusyMode, type WaitingOptions, waitingOptions } from '../decorators/options.js';
import { runOnce } from '../decorators/run-once.js';
import { type AsyncMethodDecorator, wrapMethod } from '../decorators/wrap-method.js';
import type { MethodSite } from '../method.js';
import { CronMethod, type CronNameOptions, cronNameOptions, cronOptionsOf } from './cron-method.js';
import { jobOf } from './cron-scheduler.js';
import { runOncePerTick } from './once-per-tick.js';
import { jobKey } from './tick.js';

/** Options for `@Once` on a `@Cron` method. `wait` has no bound by default. */
export interface CronOnceOptions<Mode extends BusyMode = BusyMode, Fallback = unknown>
  extends CronNameOptions, ExclusiveOptions, WaitingOptions<Mode, Fallback> {}

const schema = v.strictObject({ ...cronNameOptions, ...exclusiveOptions, ...waitingOptions });

const EXAMPLE = `@Once('webhook:#<args.id>', { keep: '3d' })`;

/** `@Once` with no key. */
export function onceForEachTick(options: object | null): AsyncMethodDecorator {
  if (options && 'keep' in options) {
    return wrapMethod('@Once', () => {
      throw new Error(`"keep" needs a key, as in ${EXAMPLE}. A @Cron method needs neither.`);
    });
  }
  return makeDecorator({
    name: '@Once',
    schema,
    options,
    check: ({ locker }, site) => {
      assertScheduled(site);
      locker.records(FEATURE);
    },
    prepare: (site) => {
      const cron = CronMethod.declare(site, options!);
      return (call) => {
        assertScheduled(site);
        return runOnce(call, (body) => runJob(cron, call, body));
      };
    },
  });
}

function runJob(
  cron: CronMethod,
  call: MethodCall<{ wait?: number | undefined }>,
  body: () => Promise<unknown>,
): Promise<unknown> {
  const { instance, args, runtime, options, decorated } = call;
  const job = jobOf(cron, call);
  // The scheduler passes a function at most. Another run's result is no answer to other arguments.
  const hasArguments = args.some((arg) => arg !== undefined && typeof arg !== 'function');
  const tick =
    job?.firedTick() ?? (hasArguments ? undefined : job?.tickNear(runtime.locker.clock.date()));
  // The other instances stand by for as long as the run takes, in case it crashes.
  const settings = { ...call.settings, wait: options.wait ?? Infinity };
  if (tick) return runOncePerTick(runtime, tick, body, settings, decorated.wrapped);
  const key = jobKey(cron.nameOf(instance as object));
  if (hasArguments) return runtime.locker.withLock(key, body, settings);
  return runtime.once.run(key, body, settings, {
    keep: 0,
    method: decorated.wrapped,
    trustsKey: true,
  });
}

function assertScheduled({ target, property }: MethodSite): void {
  if (cronOptionsOf(target, property)) return;
  throw new LockConfigError(
    `@Once() without a key only works on a @Cron method. Give it a key and "keep", as in ${EXAMPLE}.`,
  );
}
