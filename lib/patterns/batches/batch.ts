import { Chain } from '../../base/chain.js';
import type { Clock } from '../../base/clock.js';
import { LockDeadlockError, LockLostError } from '../../base/errors.js';
import { type Exits, type Hold, runUnder } from '../../core/acquire/hold.js';
import type { Locker } from '../../core/locker.js';
import { type CallSettings, lastChanceOf, type Represented } from '../../core/options.js';
import type { DelegatedCall } from '../../core/reentry/delegated-call.js';
import { asLastTry, onBehalfOf } from '../../core/special-calls.js';
import { WaitingCaller, type Group } from '../caller.js';

/** One caller's share of a batch. */
interface Part {
  readonly items: unknown[];
  /** The method is not called with its items after this. */
  readonly lastChance: number;
  readonly signal: AbortSignal | undefined;
  /** Whether the method was called with its items. */
  began: boolean;
  /** Whether it was made inside a lock, and so can be part of a deadlock. */
  nested: boolean;
}

type Member = WaitingCaller<unknown[], Part>;

/** Gives the outcome of a call whose items never reached the method. */
export type IfRefused = (error: unknown) => unknown;

/** What the calls of one batch have in common. */
export interface BatchWork extends Pick<Exits<Hold>, 'method'> {
  readonly locker: Locker;
  readonly keys: readonly string[];
  /** Those of the first caller. Each caller keeps its own `wait` and `signal`. */
  readonly settings: CallSettings;
  /** Calls the method with this list. */
  perform(items: unknown[]): Promise<unknown[]>;
  /** Hears that the batch takes no more callers. */
  closed(batch: Batch): void;
}

/** Calls that wait for one lock together. Whoever is still there when it is granted is in the run. */
export class Batch implements Group<unknown[], Part>, Represented {
  readonly clock: Clock;
  readonly callers = new Chain<Member>();
  readonly nested: DelegatedCall<unknown[]>[] = [];
  /** How many items its callers have between them. */
  size = 0;
  /** When the request for the lock runs out. A caller that waits as long needs no timer. */
  private deadline: number | undefined;
  /** Whether that request has no wait, and so takes as long as the store does. */
  private asksOnce = false;
  private request: AbortController | undefined;
  private members: Member[] | undefined;
  private results: unknown[] | undefined;

  constructor(private readonly work: BatchWork) {
    this.clock = work.locker.clock;
  }

  get waiting(): number {
    return this.callers.size;
  }

  /** Adds a call. `items` becomes the batch's own. */
  join(items: unknown[], settings: CallSettings, ifRefused?: IfRefused): Promise<unknown[]> {
    const { wait, signal } = settings;
    const now = this.clock.now();
    const part: Part = {
      items,
      lastChance: lastChanceOf(now, wait),
      signal,
      began: false,
      nested: false,
    };
    const caller = new WaitingCaller(this, part, now + wait, signal);
    this.size += items.length;
    if (this.deadline === undefined) this.ask(caller.deadline, wait, signal !== undefined);
    else if (caller.deadline < this.deadline || (this.asksOnce && wait > 0)) this.expire(caller);
    const nested = this.work.locker.delegate(caller.outcome, settings);
    if (nested) this.nested.push(nested);
    part.nested = nested !== undefined;
    const outcome = nested?.promise ?? caller.outcome;
    if (!ifRefused) return outcome;
    return outcome.catch((error: unknown) => {
      if (part.began) throw error;
      return ifRefused(error) as unknown[];
    });
  }

  gaveUp({ detail: { items } }: Member): void {
    this.size -= items.length;
    if (this.callers.size > 0) return;
    this.work.closed(this);
    this.request?.abort();
  }

  /** A signal costs more than the rest of a lock, so there is one only if everyone may leave early. */
  private ask(deadline: number, wait: number, abortable: boolean): void {
    const { locker, keys } = this.work;
    this.deadline = deadline;
    this.asksOnce = wait === 0;
    this.request = abortable ? new AbortController() : undefined;
    const signal = this.request?.signal;
    const settings = onBehalfOf(this, this.work.settings, { wait, signal });
    locker.inBackground(() => {
      runUnder(locker.enter(keys, settings), () => this.run(), this.work).then(
        () => this.answer(),
        (error: unknown) => (this.members ? this.fail(error) : this.refuse(error)),
      );
    });
  }

  private async run(): Promise<void> {
    this.work.closed(this);
    const items: unknown[] = [];
    const now = this.clock.now();
    this.members = [];
    for (const member of this.callers.toArray()) {
      if (now > member.detail.lastChance) {
        this.expire(member);
        continue;
      }
      this.members.push(member);
      member.leave().detail.began = true;
      for (const item of member.detail.items) items.push(item);
    }
    if (this.members.length > 0) this.results = await this.work.perform(items);
  }

  private answer(): void {
    this.share((member, results) => member.resolve(results!));
  }

  /** A loss carries what its body returned, of which a caller may see only its own part. */
  private fail(error: unknown): void {
    this.share((member, results) => {
      const lost = error instanceof LockLostError;
      member.reject(
        lost ? new LockLostError(error.key, error.reason, results, error.detail) : error,
      );
    });
  }

  private share(give: (member: Member, results: unknown[] | undefined) => void): void {
    let start = 0;
    for (const member of this.members!) {
      give(member, this.results?.slice(start, (start += member.detail.items.length)));
    }
  }

  /** Callers that came later have time left. One more request covers them all. */
  private refuse(error: unknown): void {
    const now = this.clock.now();
    let latest = -Infinity;
    for (const caller of this.callers.toArray()) {
      const over = caller.deadline <= Math.max(now, this.deadline!);
      if (error instanceof LockDeadlockError ? caller.detail.nested : over) caller.cancel(error);
      else latest = Math.max(latest, caller.deadline);
    }
    if (this.callers.size === 0) return;
    this.ask(latest, Math.max(0, Math.ceil(latest - now)), true);
    for (const caller of this.callers.toArray()) if (caller.deadline < latest) this.expire(caller);
  }

  /** It asks once more by itself, as only the locker knows whether the key is busy or the store down. */
  private expire(caller: Member): void {
    const { locker, keys } = this.work;
    caller.expireWith(() => {
      const { lastChance, signal } = caller.detail;
      const settings = asLastTry(lastChance, { ...this.work.settings, signal });
      const perform = (): Promise<unknown[]> => {
        caller.detail.began = true;
        return this.work.perform(caller.detail.items);
      };
      return locker.inBackground(() => runUnder(locker.enter(keys, settings), perform, this.work));
    });
  }
}
