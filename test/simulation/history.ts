import type { CallPlan, Fault, Link, Plan } from './plan.js';

// What the callers saw, in true time. A moment that never came is `Infinity`.

export interface Span {
  readonly from: number;
  readonly to: number;
}

/** One life of an application instance. */
export interface Process {
  readonly name: string;
  readonly instance: number;
  /** How fast its clock runs. */
  readonly rate: number;
  /** `inBody` marks a stall that a lock's body caused, and that can come just after any grant. */
  readonly stalls: (Span & { readonly inBody: boolean; readonly frozen: boolean })[];
  crashedAt: number;
  closingAt: number;
  closedAt: number;
}

/** How a call or a transaction was started by the one around it. */
export interface Origin {
  readonly parent: Call | Transaction | undefined;
  readonly link: Link;
  /** From when the parent awaits it in plain sight. */
  awaitedFrom: number;
}

/** One call of a transaction's callback, or a savepoint. */
export interface Transaction {
  readonly name: string;
  readonly origin: Origin;
  /** What a savepoint is in. */
  readonly outer: Transaction | undefined;
  readonly holds: Hold[];
  /** The reservations that it releases, and whose keys it holds until its end. */
  readonly released: Hold[];
  endedAt: number;
  committed: boolean;
}

export interface Call {
  readonly name: string;
  readonly plan: CallPlan;
  readonly process: Process;
  readonly origin: Origin;
  /** The transaction that was open when it was made, and the innermost savepoint or else the same. */
  readonly transaction: Transaction | undefined;
  readonly savepoint: Transaction | undefined;
  /** `transaction` and those around it, in which a fork goes on once that one has ended. */
  readonly transactions: Transaction[];
  readonly calledAt: number;
  cancelledAt: number;
  /** When its body began. The calls of a batch share one. */
  enteredAt: number;
  settledAt: number;
  hold?: Hold;
  /** Whether it ran in a batch that others could join, and so outside its caller's locks. */
  merged?: boolean;
  /** The reservation that it made or used. */
  reservation?: Reserved;
  /** When that reservation was to end, as far as this call was told. */
  expiresAt?: number;
  result?: unknown;
  error?: unknown;
}

export interface Reserved {
  readonly id: string;
  /** For each key, the hold of the call that first got it. An owner's reservations may share one. */
  readonly parts: Hold[];
}

/** One body's time under a lock, or one key's reservation. */
export interface Hold {
  readonly call: Call;
  readonly tokens: Map<string, bigint>;
  readonly from: number;
  /** When the body ended. */
  to: number;
  /** The last time that `held` was true, and the first time that it was false. */
  lastHeld: number;
  firstLost: number;
  /** Absent if nobody listened to the signal. */
  abortedAt?: number;
}

export class History {
  readonly processes: Process[] = [];
  readonly calls: Call[] = [];
  readonly holds: Hold[] = [];
  readonly faults: (Fault & Span)[] = [];
  readonly violations: string[] = [];
  transactions = 0;
  private readonly lines: [number, string][] = [];

  constructor(
    readonly plan: Plan,
    readonly tracing: boolean,
  ) {}

  log(time: number, who: string, describe: () => string): void {
    if (this.tracing) this.lines.push([time, `${who.padEnd(6)} ${describe()}`]);
  }

  violate(guarantee: string, what: string): void {
    this.violations.push(`${guarantee}: ${what}`);
  }

  trace(): string[] {
    return this.lines
      .toSorted(([a], [b]) => a - b)
      .map(([time, text]) => `${time.toFixed(2).padStart(9)} ${text}`);
  }
}

export function overlap(a: Span, b: Span): number {
  return Math.max(0, Math.min(a.to, b.to) - Math.max(a.from, b.from));
}
