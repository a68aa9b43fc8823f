import type { Grant } from '../lease/grant.js';
import { InspectablePromise } from './await-chain.js';
import type { Nesting } from './nesting.js';

/**
 * A call from inside a lock that waits while another call takes the key for it, as in a batch. It
 * shows the search for deadlocks which holders wait for that other call.
 */
export class DelegatedCall<T> extends InspectablePromise<T> {
  /** Its `promise` is to be handed out in place of `result`. It has a `nesting` until that settles. */
  constructor(
    private nesting: Nesting | undefined,
    result: Promise<T>,
  ) {
    super();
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
