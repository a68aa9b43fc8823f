import { FaultyProxy } from '../support/proxy.js';
import { type Deployment, type ServerProcess, waitFor } from './server-process.js';

/** How one kind of database replicates. */
export interface Replication {
  urlAt(port: number): string;
  /** Makes a server, running or not, a fresh copy of the one at `port`, which it then follows. */
  follow(replica: ServerProcess, port: number): Promise<void>;
  promote(replica: ServerProcess): Promise<unknown>;
  query(url: string, sql: string): Promise<Record<string, unknown>[]>;
}

export interface PairOptions {
  /** With `false`, the primary has no replica until `rebuildReplica`. */
  attached?: boolean;
}

/** A primary and its asynchronous replica. `url` leads to whichever is the primary. */
export class Pair implements Deployment {
  readonly url: string;
  readonly nodes: readonly ServerProcess[];
  private beats = 0;

  private constructor(
    public primary: ServerProcess,
    public replica: ServerProcess,
    /** What clients connect to. */
    readonly address: FaultyProxy,
    /** What the replica's copy of the log comes through. */
    private readonly feed: FaultyProxy,
    private readonly replication: Replication,
  ) {
    this.url = replication.urlAt(address.port);
    this.nodes = [primary, replica];
  }

  static async of(
    primary: ServerProcess,
    replica: ServerProcess,
    replication: Replication,
    { attached = true }: PairOptions,
  ) {
    const [address, feed] = [
      await FaultyProxy.to(primary.port),
      await FaultyProxy.to(primary.port),
    ];
    const pair = new Pair(primary, replica, address, feed, replication);
    try {
      await replication.query(pair.url, 'CREATE TABLE beats (beat integer PRIMARY KEY)');
      if (attached) await pair.rebuildReplica();
    } catch (error) {
      await pair.stop();
      throw error;
    }
    return pair;
  }

  /** Resolves once the replica has all that the primary has committed so far. */
  async catchUp(): Promise<void> {
    const beat = ++this.beats;
    await this.ask(this.primary, `INSERT INTO beats VALUES (${beat})`);
    await waitFor('the replica has caught up', async () => {
      return (await this.ask(this.replica, `SELECT 1 FROM beats WHERE beat = ${beat}`)).length > 0;
    });
  }

  /** From now on the replica hears nothing. */
  fallBehind(): void {
    this.feed.silence();
  }

  /** From now on the primary does not see the replica either. */
  cutOffReplica(): void {
    this.feed.cut();
    this.feed.filter = () => false;
  }

  /** Promotes the replica and moves the address. What becomes of the old primary is left open. */
  async promote(): Promise<void> {
    this.cutOffReplica();
    await this.replication.promote(this.replica);
    [this.primary, this.replica] = [this.replica, this.primary];
    this.address.target = this.primary.port;
  }

  async rebuildReplica(): Promise<void> {
    this.feed.target = this.primary.port;
    this.feed.cut();
    this.feed.heal();
    await this.replication.follow(this.replica, this.feed.port);
    await this.catchUp();
  }

  async stop(): Promise<void> {
    await Promise.all([this.address, this.feed, ...this.nodes].map((part) => part.stop()));
  }

  ask({ port }: ServerProcess, sql: string) {
    return this.replication.query(this.replication.urlAt(port), sql);
  }
}
