// An inherited async context shows where a call came from, not that anyone waits for it. V8's async
// stack trace does: it is the chain of who awaits whom. It goes through `await`, `return`, `then`
// chains and `Promise.all` and its kin. It stops at a promise with two reactions, and at one that is
// settled by hand, as in RxJS, p-limit or code compiled to `__awaiter`. So "seen" is proof that a
// holder waits, and "not seen" proves nothing.

import { callSites } from '../../base/call-sites.js';

/** V8 would follow a cycle of awaits for ever. */
const MOST_FRAMES = 1000;
const TAG = 'LockFrame#';

/**
 * The receiver of an async method, by which that very activation can be found in a stack. Only an
 * instance of a subclass will do: V8 names others by their class, and ignores the tag.
 */
export abstract class Frame {
  [Symbol.toStringTag] = TAG;
}

/** A promise that is settled from outside, and can look at who awaits it. Until then that is free. */
export class InspectablePromise<T> {
  resolve!: (value: T | Promise<T>) => void;
  reject!: (reason: unknown) => void;
  readonly promise = new Promise<T>((resolve, reject) => {
    this.resolve = resolve;
    this.reject = reject;
  });
  private wake: (() => void) | undefined;

  /** Calls `look` within a few microtasks, unless it is settled by then. `look` may call `areAwaiting`. */
  inspect(look: () => void): void {
    if (this.wake) return this.wake();
    const { resolve } = this;
    resolve(this.watch(look));
  }

  /** Takes the promise's place. A stack is only there while an async function in the chain runs. */
  private async watch(look: () => void): Promise<T> {
    let settle: (() => T | Promise<T>) | undefined;
    this.wake = () => {};
    this.resolve = (value) => {
      settle = () => value;
      this.wake!();
    };
    this.reject = (reason) => {
      settle = () => Promise.reject(reason);
      this.wake!();
    };
    // A promise that was returned from an async function is linked to its caller a microtask later.
    await Promise.resolve();
    await Promise.resolve();
    while (!settle) {
      look();
      if (!settle) await new Promise<void>((wake) => (this.wake = wake));
    }
    return settle();
  }
}

/** For each frame: whether it is among the functions that await the running one. */
export function areAwaiting(frames: readonly (Frame | undefined)[]): boolean[] {
  if (frames.length === 0) return [];
  frames.forEach((frame, index) => frame && (frame[Symbol.toStringTag] = TAG + index));
  const awaiting = callSites(MOST_FRAMES).filter((site) => site.isAsync());
  const seen = new Set(awaiting.map((site) => site.getTypeName()));
  // By its tag and not its place, as one frame may hold two locks.
  const found = frames.map((frame) => frame !== undefined && seen.has(frame[Symbol.toStringTag]));
  for (const frame of frames) if (frame) frame[Symbol.toStringTag] = TAG;
  return found;
}

/**
 * The function in which the chain of those who await the running call begins, if anyone does. Work
 * that was forked has another than the code that forked it, although two requests may have the same.
 */
export function originOfAwaits(): string | undefined {
  const sites = callSites(MOST_FRAMES);
  const isFrame = (site: NodeJS.CallSite): boolean => site.getTypeName()?.startsWith(TAG) ?? false;
  const site = sites
    .slice(sites.findIndex(isFrame) + 1)
    .findLast((one) => !isFrame(one) && one.getFileName()?.startsWith('node:') === false);
  return (
    site &&
    `${site.getFileName()}:${site.getEnclosingLineNumber()}:${site.getEnclosingColumnNumber()}`
  );
}

class Probe extends Frame {
  async run(): Promise<boolean> {
    const outcome = new InspectablePromise<boolean>();
    outcome.inspect(() => outcome.resolve(areAwaiting([this])[0]!));
    return await outcome.promise;
  }
}

/** Whether this runtime shows who awaits whom at all. */
export function showsAwaits(): Promise<boolean> {
  return new Probe().run();
}
