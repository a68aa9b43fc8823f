import { singleFlight } from '../../../base/promises.js';
import type { RedisLink } from './link.js';
import type { ServerPool } from './server-pool.js';

/** The connection on which an instance hears notices. */
export class Subscriber {
  private link: RedisLink | undefined;

  constructor(
    private readonly pool: ServerPool,
    /** What to do with a message, by channel. */
    private readonly listeners: ReadonlyMap<string, (message: string) => void>,
  ) {}

  get open(): boolean {
    return this.link?.open === true;
  }

  close(): void {
    this.link?.close();
  }

  /** Makes sure that it is subscribed, and that its link is alive. */
  readonly check = singleFlight(async () => {
    await (this.link?.open ? this.link.ask((client) => client.ping()) : this.subscribe());
  });

  /** Any node will do, as Redis passes a message on to replicas and across a cluster. */
  private async subscribe(): Promise<void> {
    const [server] = this.pool.connected;
    if (!server) throw new Error('no Redis server is connected');
    const link = await this.pool.dial(server.link.address);
    link.client.on('message', (channel: string, message: string) => {
      if (link.open) this.listeners.get(channel)?.(message);
    });
    await link.ask((client) => client.subscribe(...this.listeners.keys()));
    const follow = (): void => link.close();
    if (!server.link.open) return follow();
    server.link.client.once('end', follow);
    link.client.once('end', () => server.link.client.off('end', follow));
    this.link = link;
    this.pool.context.recheck();
  }
}
