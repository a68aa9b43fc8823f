import { setMaxListeners } from 'node:events';
import { LockLostError } from '../../lib/base/errors.js';
import type { LockHandle } from '../../lib/core/acquire/lock.js';
import type { CallSettings } from '../../lib/core/options.js';
import {
  CONFLICT,
  Database,
  type Handle,
  openHandle,
  outermost,
  transactionsAround,
} from './database.js';
import type { Call, Hold, Origin, Transaction } from './history.js';
import type { Instance } from './instance.js';
import type { CallPlan, Step, Task, TransactionPlan } from './plan.js';

export const OUTSIDE: Origin = { parent: undefined, link: 'fork', awaitedFrom: Infinity };
export const CANCELLED = 'cancelled';
export const BODY_FAILED = 'the body failed';

/** Carries out steps in one process, and writes down what its callers see. */
export class Workload {
  private readonly locks = new Map<Hold, LockHandle>();
  private readonly database: Database;

  constructor(readonly process: Instance) {
    this.database = new Database(process);
    process.library.follow(this.database);
  }

  async run(steps: Step[], parent?: Call | Transaction, afterEach?: () => void): Promise<void> {
    const { process } = this;
    const { clock } = process;
    for (const step of steps) {
      if (!('tasks' in step)) {
        if (step.do === 'freeze') process.freeze(step.time, true);
        else if (step.do === 'block') await process.block(step.time, true);
        else if (step.time > 0) await clock.sleep(step.time);
        afterEach?.();
        continue;
      }
      const origin: Origin = { parent, link: step.do, awaitedFrom: Infinity };
      const start = () => Promise.all(step.tasks.map((task) => this.task(task, origin)));
      if (step.do === 'fork') void start();
      else if (step.do === 'borrow') process.start(start, step.time);
      else if (step.do === 'detached') await process.library.detached(start);
      else if (step.do === 'hidden') await new Promise((done) => void start().then(() => done(0)));
      else {
        const all = start();
        if (step.do === 'later') await clock.sleep(step.time);
        origin.awaitedFrom = clock.time;
        await all;
      }
      afterEach?.();
    }
  }

  /** Runs the steps of a call that has its lock, and looks at `held` after each. */
  protected async body(call: Call, lock: LockHandle): Promise<string> {
    const { process } = this;
    // The key of a `once` has a prefix, and a reservation's keys are in its maker's order.
    const named = call.reservation || call.plan.perItem ? lock.keys : call.plan.keys;
    const tokens = new Map(lock.keys.map((key, at) => [named[at]!, lock.fencingTokenOf(key)]));
    const hold = this.enter(call, tokens);
    this.locks.set(hold, lock);
    if (!call.plan.deaf && !call.plan.blind) this.listen(hold, lock);
    this.probe(hold);
    await this.run(call.plan.steps, call, () => this.probe(hold));
    hold.to = process.stamp();
    process.log(() => `${call.name} leaves`);
    if (call.transaction?.endedAt === Infinity) call.transaction.holds.push(hold);
    if (call.plan.fails) throw BODY_FAILED;
    return call.name;
  }

  protected enter(call: Call, tokens: Hold['tokens']): Hold {
    const { process } = this;
    const from = process.stamp();
    const hold: Hold = {
      call,
      tokens,
      from,
      to: Infinity,
      lastHeld: -Infinity,
      firstLost: Infinity,
    };
    process.log(() => `${call.name} enters with ${[...tokens.values()].join(' ')}`);
    call.enteredAt = Math.min(call.enteredAt, from);
    call.hold = hold;
    process.history.holds.push(hold);
    return hold;
  }

  /** It never rejects. */
  protected async task(task: Task, origin: Origin): Promise<void> {
    this.process.busy++;
    if (task.kind !== 'transaction') await this.call(task, origin);
    else await this.transaction(task, origin);
    this.process.busy--;
  }

  private async transaction(plan: TransactionPlan, origin: Origin): Promise<void> {
    const probe = ({ holds }: Transaction): void =>
      holds.filter(isSurelyKept).forEach((hold) => this.probe(hold));
    const callback = async ({ state }: Handle): Promise<void> => {
      await this.run(plan.steps, state);
      probe(state);
      if (plan.fails === 'callback') throw BODY_FAILED;
    };
    try {
      const receiver = (plan.savepoint && openHandle()) || this.database;
      await receiver.transaction(callback, { plan, origin, committing: probe });
    } catch (error) {
      const expected = error === BODY_FAILED || error === CONFLICT;
      if (!expected && !(error instanceof LockLostError)) throw error;
    }
  }

  /** Takes the call's lock, and runs `body` under it. */
  protected async perform(call: Call, settings: CallSettings): Promise<unknown> {
    const { locker } = this.process;
    const { kind, keys } = call.plan;
    if (kind === 'withLock')
      return locker.withLock(keys, (lock) => this.body(call, lock), settings);
    const lock = await locker.acquire(keys, settings);
    try {
      return await this.body(call, lock);
    } finally {
      await lock.release();
    }
  }

  /** Makes a call and records its outcome. */
  private async call(plan: CallPlan, origin: Origin): Promise<void> {
    const { process } = this;
    const { clock, history, locker } = process;
    const savepoint = openHandle()?.state;
    const call: Call = {
      name: `c${history.calls.length + 1}`,
      plan,
      process,
      origin,
      transaction: savepoint && outermost(savepoint),
      savepoint,
      transactions: transactionsAround(),
      calledAt: process.stamp(),
      cancelledAt: Infinity,
      enteredAt: Infinity,
      settledAt: Infinity,
    };
    history.calls.push(call);
    process.log(() => `${call.name} ${describe(call)}`);
    const controller = plan.cancelAfter === undefined ? undefined : new AbortController();
    const cancel = (): void => {
      call.cancelledAt = process.stamp();
      controller!.abort(CANCELLED);
    };
    const timer = controller && clock.setTimeout(cancel, plan.cancelAfter!);
    const options = { ...plan.options, label: call.name, signal: controller?.signal };
    try {
      call.result = await this.perform(call, locker.settings(options));
    } catch (error) {
      call.error = error;
    }
    clock.clearTimeout(timer);
    call.settledAt = process.stamp();
    process.log(
      () => `${call.name} ${call.error ? String(call.error as Error).slice(0, 160) : 'returns'}`,
    );
  }

  private listen(hold: Hold, lock: LockHandle): void {
    const { signal } = lock;
    const { plan } = hold.call;
    const heard = (): void => {
      hold.abortedAt = this.process.stamp();
      this.process.log(() => `${hold.call.name} hears of a loss: ${signal.reason.reason}`);
      if (!plan.retries || hold.to < Infinity) return;
      void lock.release();
      void this.task({ ...plan, steps: [], retries: false }, OUTSIDE);
    };
    // Nested calls share one signal.
    setMaxListeners(0, signal);
    hold.abortedAt = Infinity;
    if (signal.aborted) hold.abortedAt = hold.from;
    else signal.addEventListener('abort', heard);
  }

  private probe(hold: Hold): void {
    if (hold.call.plan.blind) return;
    const { held } = this.locks.get(hold)!;
    const time = this.process.stamp();
    if (held) hold.lastHeld = time;
    else hold.firstLost = Math.min(hold.firstLost, time);
    const { confirmations, history } = this.process;
    if (held && [...hold.tokens.values()].some((token) => confirmations.until(token) < time)) {
      history.violate('Leases', `${hold.call.name} is held for longer than the store confirmed`);
    }
  }
}

/** The library learns of a commit a few microtasks late, and counts a call in between to that transaction. */
function isSurelyKept({ call }: Hold): boolean {
  return !call.transactions.some(
    ({ endedAt }) => endedAt < call.calledAt && call.calledAt < endedAt + 1e-4,
  );
}

function describe({ plan, origin: { parent, link }, savepoint }: Call): string {
  const inside = parent ? ` (${link} by ${parent.name})` : '';
  const options = Object.entries(plan.options).map(([name, value]) => `${name}=${String(value)}`);
  for (const flag of ['blind', 'fails', 'lasts', 'owner'] as const) {
    if (plan[flag]) options.push(`${flag}=${plan[flag]}`);
  }
  return `${plan.kind} ${plan.keys.join('+')} ${options.join(' ')}${inside}${savepoint ? ` in ${savepoint.name}` : ''}`;
}
