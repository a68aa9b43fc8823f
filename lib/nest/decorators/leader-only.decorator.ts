import * as v from 'valibot';
import { leaderKey } from '../../patterns/leadership/leadership.js';
import { type CronNameOptions, cronNameOptions, firedTick } from '../cron/cron-scheduler.js';
import { markTick } from '../cron/leader-tick.js';
import { makeDecorator } from './decorated-method.js';
import {
  type AsyncMethodDecorator,
  type DecoratorOptions,
  decoratorOptions,
  type OptionsSource,
} from './options.js';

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
    jobPrefix: `${name}:`,
    prepare: () => {
      const key = leaderKey(name);
      return async (call) => {
        const tick = firedTick(call);
        const { leadership, locker } = call.runtime;
        const hold = await leadership.startJob(
          key,
          tick && ((term) => markTick(locker, term, tick)),
        );
        return hold && call.runHeld(Promise.resolve(hold));
      };
    },
  });
}
