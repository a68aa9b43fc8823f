import * as v from 'valibot';
import { leaderKey } from '../../patterns/leadership/leadership.js';
import { CronMethod, type CronNameOptions, cronNameOptions } from '../cron/cron-method.js';
import { jobOf } from '../cron/cron-scheduler.js';
import { markTick } from '../cron/leader-tick.js';
import { makeDecorator } from './make-decorator.js';
import { type DecoratorOptions, decoratorOptions, type OptionsSource } from './options.js';
import { runHeld } from './run-held.js';
import type { AsyncMethodDecorator } from './wrap-method.js';

const schema = v.strictObject({ ...decoratorOptions, ...cronNameOptions });
/** Options from a function come too late to name a job. */
const computedSchema = v.strictObject(decoratorOptions);

/**
 * Runs the method only on the instance that leads `name`, and resolves `undefined` elsewhere. The
 * first instance to call it becomes the leader, and stays so until it shuts down or loses the lock.
 * On a `@Cron` method, a new leader does not repeat a scheduled run that the last one started.
 *
 * @example
 * \@Cron('0 3 * * *')
 * \@LeaderOnly('reports')
 * async sendReport() {}
 */
export function LeaderOnly(
  name: string,
  options: OptionsSource<DecoratorOptions> | (DecoratorOptions & CronNameOptions) = {},
): AsyncMethodDecorator {
  return makeDecorator({
    name: '@LeaderOnly',
    schema: typeof options === 'function' ? computedSchema : schema,
    options,
    prepare: (site) => {
      const key = leaderKey(name);
      const cron = CronMethod.declare(site, options, `${name}:`);
      return async (call) => {
        const tick = jobOf(cron, call)?.firedTick();
        const { leadership, locker } = call.runtime;
        const hold = await leadership.startJob(
          key,
          tick && ((term) => markTick(locker, term, tick)),
        );
        return hold && runHeld(call, Promise.resolve(hold));
      };
    },
  });
}
