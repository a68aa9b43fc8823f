import { LockLostError } from '../../../lib/base/errors.js';
import type { Call, History, Hold } from '../history.js';
import { LONGEST_DELAY } from '../network.js';
import { goneAt, lostData, outagesOf, throughBy } from './outages.js';
import { finalAt, meets, pathTo, rolledBackAt, transactionsOf, waitOf } from './relations.js';

/** Each caller of a batch gets its own result, and each caller of `once` that of a run which counts. */
export function checkResults(history: History): void {
  for (const call of history.calls) {
    const { name, plan, result } = call;
    if (result === undefined || result === name) continue;
    if (plan.kind === 'batch') history.violate('Batches', `${name} got another caller's result`);
    if (plan.kind !== 'once') continue;
    const wrong = (what: string): void => history.violate('Once', `${name} got ${what}`);
    const source = rivalsOf(history, call).find((other) => other.name === result);
    if (!source?.hold || source.plan.fails) wrong('a result that no run returned');
    else if (isInner(history, source.hold)) wrong(`the result of ${source.name}, an inner run`);
    else if (isUndoneFor(call, source.hold))
      wrong(`the result of ${source.name}, which was rolled back`);
  }
}

function isUndoneFor(call: Call, run: Hold): boolean {
  const undoneAt = rolledBackAt(run.call);
  if (undoneAt === Infinity || undoneAt < run.call.settledAt) return false;
  return !transactionsOf(call).includes(run.call.transaction!) || call.calledAt > undoneAt;
}

/** A body that has finished does not run again, unless its result had no way to last. */
export function checkRuns(history: History): void {
  const runs = history.holds.filter(
    (hold) => ['once', 'tick'].includes(hold.call.plan.kind) && !isInner(history, hold),
  );
  for (const run of runs) {
    const { name, plan } = run.call;
    // A scheduled run that throws has still run.
    if ((plan.fails && plan.kind === 'once') || finalAt(run.call, run.to) === Infinity) continue;
    const again = runs.find(
      ({ call, from }) => call.plan.keys[0] === plan.keys[0] && from > run.from,
    );
    if (again && !mayRunAgain(history, run, again.from)) {
      history.violate(
        plan.kind === 'once' ? 'Once' : 'Cron',
        `${again.call.name} ran after ${name}`,
      );
    }
  }
}

function mayRunAgain(history: History, run: Hold, time: number): boolean {
  const { call, from } = run;
  const { process } = call;
  if (lostData(history, { from: call.calledAt, to: time })) return true;
  const rivals = rivalsOf(history, call);
  const hasRead = (other: Call): boolean =>
    other.result === call.name && other.process !== process && other.settledAt < time;
  if (rivals.some(hasRead)) return false;

  const doneAt = finalAt(call, run.to);
  const storedAt = throughBy(history, process, doneAt);
  if (goneAt(history, process) < storedAt) return true;
  if (!mayBeLost(history, run, storedAt)) return false;
  // It may have stopped halfway.
  if (mayHear(history, call) && (run.firstLost < run.to || call.error instanceof LockLostError))
    return true;
  // Whoever gets the lock meanwhile cannot tell the runner from one that has died. Its own process can.
  return rivals.some((other) => {
    const wait = waitOf(other);
    const until = other.process === process ? doneAt : storedAt;
    return meets({ from: wait.from, to: wait.to + LONGEST_DELAY }, { from, to: until });
  });
}

/** A body can also learn of a loss through a lock around it or inside it, which has the same signal. */
function mayHear({ holds }: History, call: Call): boolean {
  return holds.some(
    ({ call: other, tokens }) =>
      !other.plan.blind &&
      tokens.has(call.plan.keys[0]!) &&
      (other === call || pathTo(other, call) || pathTo(call, other)),
  );
}

function mayBeLost(history: History, { call }: Hold, until: number): boolean {
  const { faults, calls } = history;
  return (
    faults.some(
      ({ kind, from }) => (kind === 'force-release' || kind === 'wipe') && from < until,
    ) ||
    calls.some(({ plan }) => plan.options.maxHold) ||
    outagesOf(history, call.process).some(({ from }) => from < until)
  );
}

function rivalsOf({ calls }: History, call: Call): Call[] {
  const { kind, keys } = call.plan;
  return calls.filter(
    (other) => other !== call && other.plan.kind === kind && other.plan.keys[0] === keys[0],
  );
}

/** Whether it runs under the lock of another run for its key. Only that one is recorded. */
function isInner(history: History, { call, tokens, from }: Hold): boolean {
  const [key] = call.plan.keys;
  return rivalsOf(history, call).some(
    (outer) =>
      outer.hold?.tokens.get(key!) === tokens.get(key!) &&
      outer.hold!.to > from &&
      pathTo(outer, call),
  );
}
