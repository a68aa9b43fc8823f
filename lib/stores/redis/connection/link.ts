import type { Redis, RedisOptions } from 'ioredis';
import { now, setImmediate, within } from '../../../base/time.js';
import { classify } from './faults.js';

export interface Address {
  readonly host: string;
  readonly port: number;
}

export function nameOf({ host, port }: Address): string {
  return `${host}:${port}`;
}

export type Driver = Pick<typeof import('ioredis'), 'Redis' | 'Command'>;

/** Settings of a user's client that must not reach the store's own connections. */
const OWN_SETTINGS = {
  lazyConnect: true,
  retryStrategy: null,
  reconnectOnError: null,
  enableOfflineQueue: false,
  enableReadyCheck: false,
  enableAutoPipelining: false,
  commandTimeout: undefined,
  socketTimeout: undefined,
  disconnectTimeout: 0,
  disableClientInfo: true,
  sentinels: undefined,
  keyPrefix: '',
  stringNumbers: false,
  readOnly: false,
  monitor: false,
  protocol: 2,
  replyMapping: 'legacy',
} satisfies RedisOptions;

const AS_TEXT = { replyEncoding: 'utf8' } as const;

/**
 * One TCP connection, used once. It never reconnects, queues or sends again, so the store knows
 * which connection each command went on.
 */
export class RedisLink {
  readonly client: Redis;
  readonly dialedAt = now();
  /** Why it ended, if it has. */
  fault: unknown;

  constructor(
    private readonly driver: Driver,
    options: RedisOptions,
    readonly address: Address,
    private readonly timeout: number,
  ) {
    this.client = new driver.Redis({ ...options, ...OWN_SETTINGS, ...address });
    hideFromTracers(this.client);
    // ioredis carries on in database 0 after a failed SELECT, which would be another set of locks.
    this.client.on('error', (error: unknown) => this.close(error));
    this.client.on('end', () => this.close());
  }

  get open(): boolean {
    return this.fault === undefined;
  }

  /** Sends a command, without the copying and converting of arguments that the client would do. */
  call(name: string, args: readonly string[]): Promise<unknown> {
    const command = new this.driver.Command(name, undefined, AS_TEXT);
    command.args = args as string[];
    return this.client.sendCommand(command) as Promise<unknown>;
  }

  /** Sends the commands in one write, which costs both ends far less than a write for each. */
  together<T>(send: () => T): T {
    const { stream } = this.client;
    stream.cork();
    try {
      return send();
    } finally {
      stream.uncork();
    }
  }

  /** The same for all that is sent until the end of this pass of the event loop. */
  holdWrites(): void {
    const { stream } = this.client;
    if (stream.writableCorked > 0) return;
    stream.cork();
    setImmediate(() => stream.uncork());
  }

  /** Gives work a deadline, past which the link counts as dead: ioredis never notices. */
  async inTime<T>(work: Promise<T>): Promise<T> {
    await within(this.timeout, Promise.allSettled([work])).catch((error: unknown) => {
      this.close(error);
      throw error;
    });
    return await work;
  }

  /** For a command that has to succeed for the link to be of any use. */
  async ask<T>(command: (client: Redis) => Promise<T>): Promise<T> {
    try {
      const answer = await within(this.timeout, command(this.client));
      if (!this.open) throw this.fault;
      return answer;
    } catch (error) {
      this.close(error);
      throw classify(this.fault);
    }
  }

  close(fault: unknown = new Error(`the connection to ${nameOf(this.address)} closed`)): void {
    if (!this.open) return;
    this.fault = fault;
    if (this.client.status !== 'end') this.client.disconnect();
  }
}

/** Sentry would start a trace for each command, and upload the keys and results in its arguments. */
function hideFromTracers(client: Redis): void {
  const send = client.sendCommand.bind(client);
  client.sendCommand = (command, stream) => {
    command.isTraced = true;
    return send(command, stream);
  };
}
