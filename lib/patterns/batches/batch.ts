import { Chain } from '../../base/chain.js';
import type { Clock } from '../../base/clock.js';
import { LockBusyError, LockDeadlockError, LockLostError, tooSlow } from '../../base/errors.js';
import { type Exits, type Hold, runUnder } from '../../core/acquire/hold.js';
import type { Locker } from '../../core/locker.js';
import {
  type CallSettings,
  FIRST_ANSWER,
  type Represented,
  type SharedRequest,
} from '../../core/options.js';
import type { DelegatedCall } from '../../core/reentry/delegated-call.js';
import type { Group, WaitingCaller } from '../caller.js';

/** One caller's share of a batch. */
export class Part {
  /** Whether the method was called with its items. */
  began = false;
  /** Only if it was made inside a lock, and so can be part of a deadlock. */
  nested: DelegatedCall<unknown[]> | undefined;
  /** The latest key that it has waited for apart from its batch. */
  waitedFor: string | undefined;
  /** How many times longer than at first its batch waits for a key. */
  persistence = 1;
  /** One of its keys that others were seen to hold while it waited. */
  busyKey: string | undefined;

  constructor(
    readonly items: unknown[],
    readonly keys: readonly string[],
    readonly settings: CallSettings,
    readonly maxBatch: number,
    /** Its place among the calls of its method. */
    readonly order: number,
    /** The method is not called with its items after this. */
    readonly lastChance: number,
  ) {}
}

export type Member = WaitingCaller<unknown[], Part>;

/** What calls must have in common to be merged. */
export interface MethodWork extends Pick<Exits<Hold>, 'method'> {
  readonly locker: Locker;
  /** Calls the method with this list. */
  readonly perform: (items: unknown[]) => Promise<unknown[]>;
  /** Says who is in the run of a batch that has got its keys. Default: its own callers. */
  readonly choose?: ((batch: Batch) => Member[]) | undefined;
}

export interface BatchWork extends MethodWork {
  readonly keys: readonly string[];
  /** Those of the first caller. Each caller keeps its own `wait` and `signal`. */
  readonly settings: CallSettings;
  readonly likelyBusy?: string | undefined;
  /** Hears that the batch takes no more callers. */
  closed?(batch: Batch): void;
  /** Runs under the lock in place of the method, and moves the callers elsewhere. */
  handOn?(callers: Member[]): Promise<void>;
}

/** Calls that wait for one lock together. Whoever is still there when it is granted is in the run. */
export class Batch implements Group<unknown[], Part>, Represented {
  readonly clock: Clock;
  readonly callers = new Chain<Member>();
  readonly nested: DelegatedCall<unknown[]>[] = [];
  /** How many items its callers have between them. */
  size = 0;
  tentative = false;
  request: SharedRequest | undefined;
  /** When the request for the lock runs out. A caller that waits as long needs no timer. */
  private deadline: number | undefined;
  /** Whether that request has no wait, and so takes as long as the store does. */
  private asksOnce = false;
  /** For a tentative batch that someone has left: how many of its callers need each key. */
  private needs: Map<string, number> | undefined;
  private members: Member[] | undefined;
  private results: unknown[] | undefined;

  constructor(private readonly work: BatchWork) {
    this.clock = work.locker.clock;
  }

  get waiting(): number {
    return this.callers.size;
  }

  get likelyBusy(): string | undefined {
    return this.work.likelyBusy;
  }

  add(caller: Member, now: number): void {
    const { deadline, detail } = caller;
    const wait = Math.min(detail.settings.wait, Math.max(0, Math.ceil(deadline - now)));
    caller.moveTo(this);
    this.size += detail.items.length;
    if (detail.nested) this.nested.push(detail.nested);
    if (this.deadline === undefined) this.ask(deadline, wait);
    else if (deadline < this.deadline || (this.asksOnce && wait > 0)) expire(caller, this.work);
  }

  /** Also for a caller that has moved to another batch. */
  gaveUp({ detail: part }: Member): void {
    part.busyKey = this.busyKeyOf(part) ?? part.busyKey;
    this.size -= part.items.length;
    if (this.callers.size === 0) {
      this.work.closed?.(this);
      this.request?.cancel(undefined);
    } else if (this.tentative) {
      this.dropKeysOf(part);
    }
  }

  /** One of a caller's keys for which the batch has had to wait. */
  busyKeyOf({ keys }: Part): string | undefined {
    return this.request?.busyKeys().findLast((key) => keys.includes(key));
  }

  /** Asks for the lock just once. If that is refused it rejects, and the callers are still waiting. */
  attempt(callers: readonly Member[], wait: number): Promise<void> {
    this.tentative = true;
    for (const caller of callers) caller.moveTo(this);
    return this.take(wait, (error) => Promise.reject(error));
  }

  /** Lets go of the keys that nobody else in the batch needs. */
  private dropKeysOf(part: Part): void {
    const needs = (this.needs ??= countKeys([
      part,
      ...this.callers.toArray().map(({ detail }) => detail),
    ]));
    for (const key of part.keys) {
      needs.set(key, needs.get(key)! - 1);
      if (needs.get(key) === 0) this.request?.dropKey(key);
    }
  }

  private ask(deadline: number, wait: number): void {
    this.deadline = deadline;
    this.asksOnce = wait === 0;
    void this.take(wait, (error) => this.refuse(error));
  }

  private take(wait: number, refused: (error: unknown) => void | Promise<void>): Promise<void> {
    const { locker, keys } = this.work;
    const settings = { ...this.work.settings, wait, signal: undefined, onBehalfOf: this };
    return locker.inBackground(() =>
      runUnder(locker.enter(keys, settings), () => this.run(), this.work).then(
        () => this.answer(),
        (error: unknown) => (this.members ? this.fail(error) : refused(error)),
      ),
    );
  }

  private async run(): Promise<void> {
    this.work.closed?.(this);
    this.members = [];
    if (this.work.handOn) return await this.work.handOn(this.callers.toArray());
    const items: unknown[] = [];
    const now = this.clock.now();
    for (const member of this.work.choose?.(this) ?? this.callers.toArray()) {
      if (now > member.detail.lastChance) {
        expire(member, this.work);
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
      if (!(error instanceof LockLostError)) return member.reject(error);
      // The batch's keys are lost together, and another caller's key is not this one's to see.
      const { keys } = member.detail;
      const foreign = !keys.includes(error.key) && this.work.keys.includes(error.key);
      member.reject(
        new LockLostError(foreign ? keys[0]! : error.key, error.reason, results, error.detail),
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
      if (error instanceof LockBusyError) caller.detail.busyKey = error.key;
      const over = caller.deadline <= Math.max(now, this.deadline!);
      if (error instanceof LockDeadlockError ? caller.detail.nested : over) caller.cancel(error);
      else latest = Math.max(latest, caller.deadline);
    }
    if (this.callers.size === 0) return;
    this.ask(latest, Math.max(0, Math.ceil(latest - now)));
    for (const caller of this.callers.toArray())
      if (caller.deadline < latest) expire(caller, this.work);
  }
}

function countKeys(parts: readonly Part[]): Map<string, number> {
  const counts = new Map<string, number>();
  for (const { keys } of parts) for (const key of keys) counts.set(key, (counts.get(key) ?? 0) + 1);
  return counts;
}

/** At its deadline it asks once more by itself, as only the locker knows whether a key is busy or the store down. */
export function expire(caller: Member, work: MethodWork): void {
  caller.expireWith(() => {
    const { locker } = work;
    const { keys, items, lastChance, busyKey } = caller.detail;
    const settings = asLastTry(lastChance, caller.deadline, caller.detail.settings);
    const perform = (): Promise<unknown[]> => {
      // Its keys have come free, but too late, and earlier callers may still be waiting for them.
      if (busyKey !== undefined) throw new LockBusyError(busyKey);
      if (locker.clock.now() > lastChance) throw tooSlow();
      caller.detail.began = true;
      return work.perform(items);
    };
    return locker.inBackground(() => runUnder(locker.enter(keys, settings), perform, work));
  });
}

/**
 * For a call that asks once more at an earlier one's deadline. It may be let in after that one's
 * last chance, or a free key's refusal would hide a busy one, so its body has to look at the time.
 */
function asLastTry(lastChance: number, deadline: number, settings: CallSettings): CallSettings {
  if (lastChance === Infinity) return { ...settings, wait: 0 };
  const release = lastChance > deadline ? settings.release : 'background';
  // With a wait of 0, a silent store would get a second try, for which there is no time.
  return { ...settings, wait: 1, release, lastChance: deadline + FIRST_ANSWER };
}
