import { setImmediate as nextTick, setTimeout as sleep } from 'node:timers/promises';
import type { LockLostError } from '../../lib/base/errors.js';
import type { LockOptions } from '../../lib/core/options.js';
import { spin } from '../support/spin.js';
import { ContextCalls } from './context-calls.js';
import { clock } from './history.js';
import { COLD_KEYS, HOT_KEYS, ONCE_KEYS, POOL_KEY, RESERVED_KEYS, SLOW_KEYS, TTL } from './keys.js';
import { type Noticeboard, PatternCalls } from './pattern-calls.js';
import type { Random } from './random.js';
import type { Witness } from './witness.js';

export interface Surroundings {
  readonly witness: Witness;
  readonly random: Random;
  readonly pace: number;
  readonly semaphores: boolean;
  readonly noticeboard: Noticeboard;
}

/** One worker's callers. */
export class Workload {
  private stopping = false;
  private readonly callers: Promise<void>[];
  private readonly contexts: ContextCalls;
  private readonly patterns: PatternCalls;

  constructor(private readonly around: Surroundings) {
    const { witness, random, noticeboard } = around;
    const records = Number(witness.locker.keepsRecords);
    this.contexts = new ContextCalls(witness, random);
    this.patterns = new PatternCalls(witness, random, noticeboard);
    this.callers = [
      ...this.loops(4, 30, () => this.hotCall()),
      ...this.loops(1, 200, () => this.contextCalls()),
      ...this.loops(1, 150, () => this.transfers()),
      ...this.loops(1, 100, () => this.batchedCalls()),
      ...this.loops(1, 150, () => this.cartCalls()),
      ...this.loops(2, 60, () => this.poolCall()),
      ...this.loops(3, 60 / around.pace, () => this.slowCall()),
      ...this.loops(1, 600, () => Promise.all(Array.from({ length: 128 }, () => this.coldCall()))),
      ...this.loops(2 * records, 150, () => this.patterns.once()),
      ...this.loops(2 * records, 150, () => this.reservedCall()),
    ];
  }

  /** Resolves once every call has ended. */
  async stop(): Promise<void> {
    this.stopping = true;
    await Promise.all(this.callers);
  }

  /** Replaces the marks of runs that were killed, which would be kept for days, with results. */
  async finishRuns(): Promise<void> {
    if (!this.around.witness.locker.keepsRecords) return;
    await Promise.all(ONCE_KEYS.map((key) => this.patterns.once(key)));
  }

  /** Whether it could lock each hot key within `patience`. */
  async probe(patience: number): Promise<boolean> {
    const deadline = clock() + patience;
    const tries = HOT_KEYS.map(async (key) => {
      for (let wait = patience; wait > 0; wait = deadline - clock()) {
        if (await this.around.witness.call([key], { wait }, async () => {})) return true;
      }
      return false;
    });
    return (await Promise.all(tries)).every(Boolean);
  }

  /** Slows the event loop inside a lock that others want. Resolves to why that was lost, if it was. */
  async stall({ duration, turn }: { duration: number; turn: number }): Promise<string | undefined> {
    const { random, witness } = this.around;
    let loss: LockLostError | undefined;
    await witness.call([random.pick(HOT_KEYS)], {}, async (lock, look) => {
      await spin(duration, turn);
      // It has to renew by itself again.
      for (const end = clock() + TTL; look() && clock() < end;) await sleep(25);
      loss = lock.signal.reason;
    });
    return loss?.reason === 'revoked' ? undefined : loss?.message;
  }

  private loops(count: number, longestPause: number, step: () => Promise<unknown>) {
    return Array.from({ length: count }, async () => {
      const { random, pace } = this.around;
      while (!this.stopping) {
        await step();
        // A caller that comes straight back takes another path through the core.
        if (random.chance(0.8)) await sleep(pace * random.between(0, longestPause));
      }
    });
  }

  private hotCall(): Promise<unknown> {
    const { random, witness } = this.around;
    const key = random.pick(HOT_KEYS);
    const roll = random.below(1000);
    if (roll < 3) {
      const victim = random.pick([...HOT_KEYS, ...SLOW_KEYS]);
      return witness.locker.forceRelease(victim).catch(witness.judge);
    }
    const options: LockOptions = {
      ...this.impatience(),
      release: random.chance(0.3) ? 'background' : 'await',
    };
    if (roll < 350) return witness.call([key], options, (lock) => witness.increment(lock));
    const keys = roll < 500 ? [key, this.coldKey(), random.pick(HOT_KEYS)] : [key];
    return witness.call(keys, { ...this.mode(0.5), ...options }, () => {
      return random.chance(0.3) ? sleep(1) : nextTick();
    });
  }

  private contextCalls(): Promise<unknown> {
    const { contexts } = this;
    const [a, b, c, d] = this.around.random.shuffled(HOT_KEYS);
    return Promise.all([
      contexts.nested(a, this.coldKey()),
      contexts.forked(b),
      contexts.borrowed(c),
      contexts.inTransaction(d),
    ]);
  }

  /** Calls of one moment whose keys overlap, so that they stand by and have their tickets tied. */
  private transfers(): Promise<unknown> {
    const { random, witness } = this.around;
    const pair = (): string[] => random.shuffled(HOT_KEYS).slice(0, 2);
    const transfer = () => witness.call(pair(), {}, () => sleep(1));
    return Promise.all([transfer(), transfer(), this.contexts.keptByTransaction(pair())]);
  }

  /** Callers of one moment, so that they share a run. */
  private batchedCalls(): Promise<unknown> {
    const key = this.around.random.pick(HOT_KEYS);
    return Promise.all([1, 2, 3, 4].map(() => this.patterns.batched(key, this.impatience())));
  }

  /** The same with keys that differ, of which one may stay busy, and one call in a transaction. */
  private cartCalls(): Promise<unknown> {
    const { random } = this.around;
    const keys = () => [
      random.pick(HOT_KEYS),
      random.chance(0.02) ? random.pick(SLOW_KEYS) : this.coldKey(),
    ];
    const call = () => this.patterns.batched(keys, { wait: TTL, ...this.impatience() });
    return Promise.all([call(), call(), call(), this.contexts.committingAfter(call)]);
  }

  /** Keeps a key at its limit. */
  private poolCall(): Promise<unknown> {
    const { random, witness } = this.around;
    return witness.call([POOL_KEY], this.mode(0.05), () => sleep(random.between(5, 40)));
  }

  /** Makes sure that whenever a fault strikes, some keys are held and waited for. */
  private slowCall(): Promise<unknown> {
    const { random, witness } = this.around;
    const until = TTL * random.between(0.2, 2);
    const options = { ...this.mode(0.7), maxHold: random.chance(0.1) ? TTL / 2 : undefined };
    return witness.call([random.pick(SLOW_KEYS)], options, async (_, look) => {
      for (const end = clock() + until; clock() < end && look() && !this.stopping;) await sleep(25);
    });
  }

  private coldCall(): Promise<unknown> {
    return this.around.witness.call([this.coldKey()], this.mode(0.8), () => nextTick());
  }

  /** Reservations, their runs and ordinary locks all compete for the same keys. */
  private reservedCall(): Promise<unknown> {
    const { random, witness } = this.around;
    const roll = random.below(10);
    if (roll < 3) return this.patterns.reserve();
    if (roll < 7) return this.patterns.resume();
    const key = random.pick(RESERVED_KEYS);
    return witness.call([key], { wait: 200 }, (lock) => witness.increment(lock));
  }

  private mode(exclusive: number): LockOptions {
    const { random, semaphores } = this.around;
    if (random.chance(exclusive)) return {};
    return semaphores && random.chance(0.6) ? { limit: random.pick([2, 3]) } : { mode: 'shared' };
  }

  private impatience(): LockOptions {
    const { random } = this.around;
    if (random.chance(0.1)) return { signal: AbortSignal.timeout(random.below(10)) };
    return random.chance(0.15) ? { wait: random.pick([0, 2, 20]) } : {};
  }

  private coldKey(): string {
    return `cold:${this.around.random.below(COLD_KEYS)}`;
  }
}
