import { randomInt } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { LockConfigError } from '../../../base/errors.js';
import { now, within } from '../../../base/time.js';
import { SessionHeartbeat } from './heartbeat.js';
import { Link, type LinkOptions, SessionExpired, type SessionKey } from './link.js';

export interface SessionOptions extends Pick<
  LinkOptions,
  'driver' | 'credentials' | 'sessionTimeout' | 'timeout'
> {
  /** The node that heartbeats check. It need not exist. */
  readonly heartbeatPath: string;
  readonly hosts: readonly LinkOptions['server'][];
  readonly minDelay: number;
  readonly maxDelay: number;
}

export interface SessionObserver {
  /** A watched node changed or went. */
  changed(path: string, link: Link): void;
  /** There is a new link, and the watches of the last one are gone. It is in use once this resolves. */
  connected(link: Link, lease: number): Promise<void>;
  /** The session's nodes are gone. The next link has a new session. */
  expired(): void;
}

const CLOSE_TIMEOUT = 500;

/** Keeps a session going over one link after another, and starts a new one when it has expired. */
export class ZooKeeperSession {
  /** How long the session is sure to outlive a transaction on a link from `ready`. */
  lease: number | undefined;
  /** Absent until the first link, and after the session has expired. */
  key: SessionKey | undefined;

  private link: Link | undefined;
  private heartbeat: SessionHeartbeat | undefined;
  /** The latest attempt to connect. It stays rejected during the pause before the next. */
  private attempt!: Promise<Link>;
  private nextHost: number;
  private readonly closing = new AbortController();

  constructor(
    private readonly options: SessionOptions,
    private readonly observer: SessionObserver,
  ) {
    this.nextHost = randomInt(options.hosts.length);
    this.start(this.connect());
  }

  /** A link whose reads show all that earlier links wrote, and after which they write no more. */
  async ready(): Promise<Link> {
    const askedAt = now();
    for (;;) {
      const { attempt } = this;
      const link = await attempt;
      const checking = this.heartbeat?.checkAfterGap();
      if (checking) await checking;
      if (attempt !== this.attempt) continue;
      if (this.heartbeat?.provesLeaseFrom(askedAt)) return link;
      // A handshake is the one thing that renews a session on the leader itself, and says so.
      this.start(this.replace(link));
    }
  }

  async close(): Promise<void> {
    this.closing.abort();
    const { link } = this;
    if (link && this.heartbeat) {
      const ending = this.drain(link).then(() => link.endSession());
      await within(CLOSE_TIMEOUT, ending).catch(() => {});
    }
    link?.destroy(new Error('the application has shut down'));
  }

  private start(attempt: Promise<Link>, failures = 0): void {
    this.attempt = attempt;
    attempt.then(
      async (link) => {
        await link.ended;
        if (attempt !== this.attempt) return;
        this.heartbeat = undefined;
        const next = this.pause(1).then(() => this.connect());
        this.start(next, 1);
      },
      () =>
        this.pause(failures + 1).then(
          () => this.start(this.connect(), failures + 1),
          () => {},
        ),
    );
  }

  /** Partly at random, so that instances spread out. It rejects once the session is closed. */
  private pause(failures: number): Promise<void> {
    const { minDelay, maxDelay } = this.options;
    const delay = Math.min(maxDelay, minDelay * 2 ** (failures - 1)) * (1 - Math.random() / 2);
    return sleep(delay, undefined, { signal: this.closing.signal });
  }

  /** Lets the work under way finish. */
  private async drain(link: Link): Promise<void> {
    this.heartbeat?.stop();
    this.heartbeat = undefined;
    while (!link.idle) await sleep(1);
  }

  private async replace(link: Link): Promise<Link> {
    await this.drain(link);
    link.destroy(new Error('the link was replaced'));
    return this.connect();
  }

  /** Tries each host once. */
  private async connect(): Promise<Link> {
    const { hosts } = this.options;
    for (let tried = 1; ; tried++) {
      this.closing.signal.throwIfAborted();
      try {
        return await this.open(hosts[this.nextHost++ % hosts.length]!);
      } catch (error) {
        if (error instanceof SessionExpired && this.key) {
          this.key = undefined;
          this.observer.expired();
          tried--;
        } else if (tried === hosts.length || error instanceof LockConfigError) {
          throw error;
        }
      }
    }
  }

  private async open(server: LinkOptions['server']): Promise<Link> {
    const link: Link = (this.link = new Link({
      ...this.options,
      server,
      session: this.key,
      firstRequest: this.link?.nextRequest,
      onChange: (path) => this.observer.changed(path, link),
    }));
    const heartbeat = new SessionHeartbeat(link, this.options.heartbeatPath);
    try {
      await link.opened;
      this.key = link.session;
      this.lease = await heartbeat.start();
      await this.observer.connected(link, this.lease);
    } catch (error) {
      throw link.destroy(error as Error);
    }
    this.heartbeat = heartbeat;
    return link;
  }
}
