import { Lock } from '../acquire/lock.js';
import type { Grant } from '../lease/grant.js';
import type { CallSettings } from '../options.js';
import { InspectablePromise } from './await-chain.js';
import { Nesting } from './nesting.js';

/**
 * A call from inside a lock that waits while another call takes the key for it, as in a batch. It
 * shows the search for deadlocks which holders wait for that other call.
 */
export class DelegatedCall<T> extends InspectablePromise<T> {
  /** Absent once it has settled. */
  private nesting: Nesting | undefined;

  /** Its `promise` is to be handed out in place of `result`. */
  constructor(outer: Lock, settings: CallSettings, result: Promise<T>) {
    super();
    this.nesting = new Nesting(Lock.around(outer, outer.environment), undefined, settings, false);
    void result
      .then(
        (value) => this.resolve(value),
        (error: unknown) => this.reject(error),
      )
      .then(() => (this.nesting = undefined));
  }

  /** Finds out, within a few microtasks, who awaits it. */
  look(): void {
    if (this.nesting) this.inspect(() => this.nesting?.look());
  }

  blockedGrants(): Grant[] {
    return this.nesting?.blockedGrants() ?? [];
  }
}
