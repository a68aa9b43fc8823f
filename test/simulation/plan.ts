import type { LockOptions } from '../../lib/core/options.js';

export const KEYS = ['a', 'b', 'c', 'd'];
export const SEMAPHORE = 2;

/** Everything that one seed does, apart from what the network makes of each message. */
export interface Plan {
  readonly ttl: number;
  readonly shutdownTimeout: number;
  readonly maxStall: number;
  readonly instances: number;
  /** The longest that a message takes, unless a fault delays it. */
  readonly latency: number;
  /** Whether the store asks for small batches, partitions and a lane for renewals. */
  readonly narrow: boolean;
  /** Whether the store grants the keys of one call together. */
  readonly ties?: boolean;
  /** Without faults, every failure needs a reason in the workload. */
  readonly calm: boolean;
  readonly actors: Actor[];
  readonly faults: Fault[];
  /** How many calls have to end with `LockDeadlockError`, where that is known. */
  readonly deadlocks?: number;
  readonly job?: Job;
}

/** A cron job that every instance has. */
export interface Job {
  readonly every: number;
  /** One for each scheduled time. */
  readonly ticks: CallPlan[];
}

/** The module's `wait`, which a call with no options of its own gets. */
export const DEFAULT_WAIT = 3000;

/** A request or a job, which starts outside every lock. */
export interface Actor {
  readonly instance: number;
  readonly at: number;
  readonly steps: Step[];
}

export type Step =
  | { readonly do: 'sleep' | 'block' | 'freeze'; readonly time: number }
  | { readonly do: Link; readonly time: number; readonly tasks: Task[] };

/**
 * How a step starts its tasks:
 * - `await` awaits them, and `later` does so after `time`.
 * - `hidden` waits through a promise that is settled by hand, and `detached` outside every lock.
 * - `fork` does not wait. Nor does `borrow`, where a timer runs them in the step's async context.
 */
export type Link = 'await' | 'later' | 'hidden' | 'detached' | 'fork' | 'borrow';

export type Task = CallPlan | TransactionPlan;

export interface TransactionPlan {
  readonly kind: 'transaction';
  readonly steps: Step[];
  /** Whether it is a savepoint when it begins in another transaction. */
  readonly savepoint?: boolean;
  /** How many commits the database refuses, each time calling the callback again. */
  readonly conflicts?: number;
  /** What makes it roll back for good. */
  readonly fails?: 'callback' | 'commit' | undefined;
  /** How long a commit or a rollback takes. */
  readonly endTime?: number;
}

/** All but the first use the latest reservation that any instance has made of their keys. */
const RESERVATION_CALLS = ['reserve', 'run', 'extend', 'release'] as const;

export function isOfReservation(kind: Task['kind']): boolean {
  return RESERVATION_CALLS.some((one) => one === kind);
}

export interface CallPlan {
  readonly kind:
    'withLock' | 'acquire' | 'batch' | 'once' | 'tick' | (typeof RESERVATION_CALLS)[number];
  readonly keys: string[];
  readonly options: LockOptions & { readonly wait: number; readonly maxHold?: number };
  readonly steps: Step[];
  readonly cancelAfter?: number | undefined;
  /** How long a reservation is made or extended for. */
  readonly lasts?: number;
  readonly owner?: string | undefined;
  /** Whether a batch's item names the keys, and so is merged with calls for others. */
  readonly perItem?: boolean;
  /** Whether the body throws. */
  readonly fails?: boolean;
  /** Whether the body leaves its signal alone, which is then never made. */
  readonly deaf?: boolean;
  /** Whether the body looks neither at its signal nor at `held`. */
  readonly blind?: boolean;
  /** Whether its abort listener releases the lock and asks for the keys again, there and then. */
  readonly retries?: boolean;
  /** Whether nothing is left that has a right to keep it out. */
  readonly mustEnter?: boolean;
}

export function awaits(task: Task): Step {
  return { do: 'await', time: 0, tasks: [task] };
}

export function sleep(time: number): Step {
  return { do: 'sleep', time };
}

export interface Fault {
  /**
   * `evict` drops every record, and leaves the tickets. `block` stops the event loop, and `freeze`
   * the thread that renews for it too. `slow` makes each turn of the event loop take `turn`.
   */
  readonly kind: (typeof FAULTS)[number] | 'evict' | 'block' | 'slow' | 'kill-thread';
  readonly turn?: number;
  readonly at: number;
  readonly lasts: number;
  readonly instance: number;
  readonly key: string;
}

export const FAULTS = [
  /** Messages are late, lost or repeated, and so overtake each other. */
  'flaky',
  'silence',
  'refuse',
  'lose-notices',
  'fail-key',
  'freeze',
  'crash',
  'wipe',
  'force-release',
  'shutdown',
] as const;
