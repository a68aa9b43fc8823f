import type { Deployment } from '../../servers/server-process.js';
import type { Faults } from '../faults.js';

/** A running topology, and what the fault test needs to know about it. */
export interface Target extends Deployment {
  /** The faults of its servers. */
  readonly faults: Faults;
  /** What the servers keep for single keys, read without the library, which hides dead tickets. */
  leftovers(): Promise<string[]>;
}
