import type { Address } from '../connection/link.js';
import type { Route, Server } from '../connection/server.js';

/**
 * How the master is found, and how it is told from one that was replaced and does not know. A
 * promoted replica stops confirming writes, but to its old master that looks like a dead replica.
 */
export interface Topology {
  /** The hash tags that keys are spread over, if they are. Part of the stored format. */
  readonly tags?: readonly string[];
  /** Counts failovers, where the topology knows of them. */
  readonly failovers?: number | undefined;
  /** For how much longer than a lease a replaced master's grants may last, in milliseconds. */
  extraPause?(lease: number): number;
  /** Where to connect, for lack of a working link or a redirection. */
  locate(): Promise<Address>;
  /** Throws if a server that was just reached cannot keep the locks. */
  admit(server: Server): void;
  /** Rejects if the server may have been replaced, given that so many replicas confirm a write. */
  checkMaster?(route: Route, replicas: number): Promise<void> | undefined;
  /** The same, for a check that is only worth its cost once the write has granted something. */
  checkAddress?(server: Server, replicas: number): Promise<void> | undefined;
  /** Whether `checkAddress` has anything to check. */
  mayBeReplaced?(server: Server): boolean;
  /** Called with the heartbeat while locks are granted, and before a write that ends a lull. */
  refresh?(server: Server, beforeWrite: boolean): Promise<void> | undefined;
}
