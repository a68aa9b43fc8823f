import { watch } from '../../../base/abort.js';
import { systemClock } from '../../../base/clock.js';
import { LockConfigError } from '../../../base/errors.js';
import { now, sleep, within } from '../../../base/time.js';
import type { Dialect, DriverError, SqlSession } from './session.js';

/** Node's and the drivers' words for a server that has no TLS or is not to be trusted. */
const TLS_REFUSED = /certificate|does not support (SSL|secure)/i;
/**
 * A login takes several round trips, and may wait for a directory or for a server to wake. Any longer,
 * and a new connection would no longer show where the address leads now.
 */
const TIMEOUTS_PER_LOGIN = 1.5;
/** After a failed login, work shares the open connections for so many milliseconds. */
const REST_AFTER_REFUSAL = 1000;
/** A server takes a moment to free the place of a connection that has closed. */
const FREED_AFTER = 50;

export type Work<T> = (session: SqlSession) => Promise<T>;

/**
 * The store's own connections. Unlike the drivers' pools, it cuts a connection that does not answer
 * in time, makes do with the open ones when it is refused another, and closes at once on a dead link.
 */
export class SessionPool {
  /** The one that was used last comes last. */
  private idle: { readonly session: SqlSession; readonly since: number }[] = [];
  private readonly busy = new Set<SqlSession>();
  /** Those that may be used again. */
  private sound = new WeakSet<SqlSession>();
  private readonly waiting: { resolve(session: SqlSession): void; reject(error: unknown): void }[] =
    [];
  private opening = 0;
  private restUntil = 0;

  constructor(
    private readonly dialect: Dialect,
    private readonly timeout: number,
    /** Closes the pool, and fails all its work. */
    private readonly signal: AbortSignal,
    /** Runs on each new session before any other work. */
    private readonly prepare: (session: SqlSession, startedAt: number) => Promise<void>,
  ) {
    watch(signal, { cancel: () => this.retire() });
  }

  /** Whether work could start now, without connecting first. */
  get ready(): boolean {
    return this.idle.length > 0;
  }

  get empty(): boolean {
    return this.idle.length + this.busy.size === 0;
  }

  async use<T>(work: Work<T>): Promise<T> {
    const session = this.takeIdle() ?? (await this.next());
    const startedAt = now();
    try {
      const result = await this.bound(this.timeout, work(session));
      this.release(session);
      return result;
    } catch (error) {
      // Whatever ails this one, such as a dead link or a demoted server, ails the others too,
      // unless they have answered since. Closing those would only add logins to an overload.
      this.closeIdle(this.idle.filter(({ since }) => since < startedAt).length);
      this.sound.delete(session);
      this.release(session);
      throw this.explain(error as DriverError);
    }
  }

  /** Opens a connection in place of the idle one that has waited longest, or of all idle ones. */
  async reconnect(all: boolean): Promise<void> {
    const session = await this.open().catch(() => undefined);
    this.closeIdle(all ? Infinity : 1);
    // The server may have been full.
    this.release(session ?? (await sleep(systemClock, FREED_AFTER).then(() => this.open())));
  }

  /** Uses none of its present connections again. */
  retire(): void {
    this.sound = new WeakSet();
    this.closeIdle();
  }

  private takeIdle(): SqlSession | undefined {
    const session = this.idle.pop()?.session;
    if (session) this.busy.add(session);
    return session;
  }

  /** A new connection, or one that becomes free first. */
  private next(): Promise<SqlSession> {
    return new Promise((resolve, reject) => {
      this.waiting.push({ resolve, reject });
      this.grow();
    });
  }

  private grow(): void {
    if (this.busy.size > 0 && now() < this.restUntil) return;
    for (; this.opening < this.waiting.length; this.opening++) {
      this.open().then(
        (session) => {
          this.opening--;
          this.release(session);
        },
        (error: unknown) => {
          this.opening--;
          this.restUntil = now() + REST_AFTER_REFUSAL;
          if (this.busy.size === 0) this.waiting.shift()?.reject(error);
          this.grow();
        },
      );
    }
  }

  private release(session: SqlSession): void {
    this.busy.delete(session);
    if (!this.sound.has(session)) {
      session.close();
      return this.grow();
    }
    this.idle.push({ session, since: now() });
    this.waiting.shift()?.resolve(this.takeIdle()!);
  }

  private async open(): Promise<SqlSession> {
    const startedAt = now();
    let session: SqlSession | undefined;
    try {
      this.signal.throwIfAborted();
      session = this.dialect.createSession(() => this.discard(session!));
      this.sound.add(session);
      const prepared = session.open().then(() => this.prepare(session!, startedAt));
      await this.bound(this.timeout * TIMEOUTS_PER_LOGIN, prepared);
      return session;
    } catch (error) {
      session?.close();
      throw this.explain(error as DriverError);
    }
  }

  private bound<T>(timeout: number, work: Promise<T>): Promise<T> {
    return within(timeout, work, systemClock, this.signal);
  }

  private closeIdle(count = Infinity): void {
    for (const { session } of this.idle.splice(0, count)) session.close();
  }

  /** A server's last word does not close the socket, which would keep the process alive. */
  private discard(session: SqlSession): void {
    this.sound.delete(session);
    if (!this.idle.some((other) => other.session === session)) return;
    this.idle = this.idle.filter((other) => other.session !== session);
    session.close();
  }

  private explain(error: DriverError): Error {
    if (error instanceof LockConfigError) return error;
    if (TLS_REFUSED.test(error.message)) {
      return new LockConfigError(
        `No trusted TLS connection to the lock database: ${error.message}. Name the server's authority with sslrootcert=FILE in the URL, or use sslmode=no-verify to encrypt without checking, or sslmode=disable.`,
      );
    }
    const cure = this.dialect.cureFor(error);
    if (cure === undefined) return error;
    const cause = error.message.replace(/\.$/, '');
    return new LockConfigError(`The lock database refused the store: ${cause}. ${cure}`);
  }
}
