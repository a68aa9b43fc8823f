import type { Grant } from '../lease/grant.js';
import { InspectablePromise } from './await-chain.js';
import type { Nesting } from './nesting.js';

/**
 * A call from inside a lock that waits while another call takes the key for it, as in a batch. It
 * shows the search for deadlocks which holders wait for that other call.
 */
export class DelegatedCall<T> {
  private readonly outcome = new InspectablePromise<T>();
  private settled = false;

  constructor(
    private readonly nesting: Nesting,
    result: Promise<T>,
  ) {
    void result.then(
      (value) => this.finish().resolve(value),
      (error: unknown) => this.finish().reject(error),
    );
  }

  /** To hand out in place of the result. */
  get promise(): Promise<T> {
    return this.outcome.promise;
  }

  /** Finds out, within a few microtasks, who awaits it. */
  look(): void {
    if (!this.settled) this.outcome.inspect(() => this.nesting.look());
  }

  blockedGrants(): Grant[] {
    return this.settled ? [] : this.nesting.blockedGrants();
  }

  private finish(): InspectablePromise<T> {
    this.settled = true;
    return this.outcome;
  }
}
