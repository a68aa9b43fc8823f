import { setMaxListeners } from 'node:events';
import { LockLostError } from '../../base/errors.js';
import type { Hold } from '../../core/acquire/hold.js';
import type { LockHandle } from '../../core/acquire/lock.js';
import type { Locker } from '../../core/locker.js';

/** One period as leader. Its lock is kept until all work that was started in it has ended. */
export class LeaderTerm implements LockHandle {
  /** Resolves once the lock is released. */
  readonly ended: Promise<void>;
  /** When it began, in milliseconds since 1970. */
  readonly since: number;
  /** Aborts when the work should wind down: on loss, and when the leader steps down. */
  private readonly ending = new AbortController();
  private readonly lost = new AbortController();
  private running = 0;
  private letGo!: () => void;

  constructor(
    private readonly lock: LockHandle,
    private readonly locker: Locker,
  ) {
    this.since = locker.clock.date();
    this.ended = new Promise<void>((resolve) => (this.letGo = resolve)).then(() => lock.release());
    // Each job that streams listens, and there is no bound on those.
    setMaxListeners(0, this.lost.signal);
    const { signal } = lock;
    if (signal.aborted) this.lose(signal.reason);
    signal.addEventListener('abort', () => this.lose(signal.reason));
  }

  /** Whether new work may start. */
  get open(): boolean {
    return this.held && !this.signal.aborted;
  }

  get keys(): readonly string[] {
    return this.lock.keys;
  }

  get held(): boolean {
    return this.lock.held && !this.lost.signal.aborted;
  }

  get signal(): AbortSignal {
    return this.ending.signal;
  }

  get fencingToken(): bigint {
    return this.lock.fencingToken;
  }

  fencingTokenOf(key: string): bigint {
    return this.lock.fencingTokenOf(key);
  }

  assertHeld(): void {
    this.lost.signal.throwIfAborted();
    this.lock.assertHeld();
  }

  /** Steps down. It cannot wait for the work to end, as the work is what calls it. */
  async release(): Promise<void> {
    void this.end();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.release();
  }

  /** What one piece of work runs under. All jobs share a leadership, so nested calls cannot enter it. */
  startWork(): Hold {
    const { signal } = this.lost;
    const isHeld = (): boolean => this.held;
    this.running++;
    return {
      signal,
      get held() {
        return isHeld();
      },
      get loss() {
        return signal.reason as LockLostError | undefined;
      },
      run(work) {
        // Another job has perhaps run since this one was let in, and stalled the process.
        if (!this.held) throw this.loss;
        return work(this);
      },
      end: () => (--this.running > 0 || this.open ? undefined : this.end()),
    };
  }

  /** Runs a campaign's work. If that fails, this steps down and rejects. */
  async serve(work: (lock: LockHandle) => unknown): Promise<void> {
    const hold = this.startWork();
    try {
      await work(this);
    } catch (error) {
      // Work that was told to stop usually ends by throwing, and that is no fault.
      const { aborted, reason } = this.signal;
      const told = aborted && (error === reason || (error as Error | null)?.name === 'AbortError');
      void this.end();
      if (!told) throw error;
    } finally {
      void hold.end();
    }
  }

  /** Tells the work to wind down, and resolves once it has and the lock is released. */
  end(reason?: unknown): Promise<void> {
    this.locker.inBackground(() => this.ending.abort(reason));
    if (this.running === 0) this.letGo();
    return this.ended;
  }

  /** Stops waiting for the work, which from here on has lost the lock. */
  abandon(): Promise<void> {
    this.lose(new LockLostError(this.keys[0]!, 'shutdown'));
    this.letGo();
    return this.ended;
  }

  private lose(loss: unknown): void {
    this.lost.abort(loss);
    void this.end(loss);
  }
}
