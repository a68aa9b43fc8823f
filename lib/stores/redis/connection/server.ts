import { LockConfigError } from '../../../base/errors.js';
import { singleFlight } from '../../../base/promises.js';
import { messageOf } from '../../../base/text.js';
import { now } from '../../../base/time.js';
import type { Signs } from '../../../core/store/pause.js';
import { type Info, Replicas } from '../failover/replicas.js';
import type { Script } from '../lua/script.js';
import { classify, isUnknownCommand } from './faults.js';
import { nameOf, type RedisLink } from './link.js';

const MOST_TRIES = 6;
/** Answers which say that a command did not run, and that it can: elsewhere, or in another epoch. */
const NOT_RUN = /^(NEWEPOCH|NOSCRIPT|MOVED|ASK) /;

/** The way to a key. */
export interface Route {
  readonly server: Server;
  /** The slot's owner, if the key has moved ahead of its slot, as while a Cluster is resharded. */
  readonly sentBy?: Server | undefined;
}

export function slotOwnerOf({ server, sentBy }: Route): Server {
  return sentBy ?? server;
}

/** A Redis process, as known through one link. */
export class Server {
  /** Changes with every start of the process. Empty if the server does not show it. */
  readonly id: string;
  readonly replicas: Replicas;
  /** When the replicas were last counted. */
  countedAt: number;
  /** When a new connection to its address was last seen to reach it. */
  reachedAt: number;
  private readonly loaded = new Set<Script>();

  constructor(
    readonly link: RedisLink,
    public info: Info,
    checked: boolean,
  ) {
    const problem = problemWith(info, checked);
    if (problem) throw new LockConfigError(`The Redis at ${nameOf(link.address)} ${problem}`);
    this.id = identityIn(info.run_id);
    this.replicas = new Replicas(link, info);
    this.countedAt = this.reachedAt = link.dialedAt;
  }

  /** What it says of itself that bears on whether it may have lost tickets. */
  get signs(): Pick<Signs, 'identity' | 'uptime' | 'mayEvict'> {
    const { uptime_in_seconds = 0, maxmemory, maxmemory_policy: policy, evicted_keys } = this.info;
    const unlimited = maxmemory === '0' && evicted_keys === '0';
    return {
      identity: this.id,
      // It is a difference of whole seconds.
      uptime: Math.max(0, Number(uptime_in_seconds) - 1) * 1000,
      mayEvict: !policy || (!unlimited && !/^(noeviction$|volatile-)/.test(policy)),
    };
  }

  /** Whether it may evict just the keys that have an expiry, as one that names no policy may. */
  get evictsExpiring(): boolean {
    return this.info.maxmemory_policy?.startsWith('volatile-') ?? true;
  }

  /** Whether it once was a replica. */
  get promoted(): boolean {
    return Number(this.info.second_repl_offset) > 0;
  }

  /** Counts the replicas again, which also shows that the link is alive. */
  readonly countReplicas = singleFlight(async () => {
    const askedAt = now();
    this.replicas.learn(await readInfo(this.link, 'replication'));
    this.countedAt = askedAt;
  });

  /**
   * Reads what it says of itself again, as behind a proxy another server may answer by now. That
   * covers the commands that were sent before it, and no later one.
   */
  async identify(...section: string[]): Promise<void> {
    const info = await readInfo(this.link, ...section);
    if (identityIn(info.run_id) !== this.id) throw this.replaced();
    this.info = { ...this.info, ...info };
  }

  /** Gives up the link, and returns the reason. */
  replaced(): Error {
    const error = new Error(`another Redis has taken the place of ${nameOf(this.link.address)}`);
    this.link.close(error);
    return error;
  }

  call(name: string, args: readonly string[], sentBy?: Server): Promise<unknown> {
    if (sentBy) this.link.client.asking().catch(() => {});
    return this.link.call(name, args);
  }

  /** The arguments start with the number of keys. A script's first call carries its source. */
  run(script: Script, args: readonly string[], sentBy?: Server): Promise<unknown> {
    if (this.loaded.has(script)) return this.call('evalsha', [script.sha, ...args], sentBy);
    this.loaded.add(script);
    return this.call('eval', [script.source, ...args], sentBy);
  }

  /** Returns only if the command that failed with this error is to be sent again. */
  throwUnlessRetriable(error: unknown, tries: number): void {
    const message = messageOf(error);
    if (message.startsWith('NOSCRIPT')) this.loaded.clear();
    if (tries < MOST_TRIES && NOT_RUN.test(message)) return;
    // A demoted master keeps its connections, and a node outside its cluster has nothing to add.
    if (/READONLY|CLUSTERDOWN|UNBLOCKED/.test(message)) this.link.close();
    throw classify(error);
  }
}

/** A real `run_id` is 40 random digits. Some hosted servers show a constant such as 0 in its place. */
export function identityIn(runId = ''): string {
  return runId.length < 12 || new Set(runId).size === 1 ? '' : runId;
}

/** A server that has no `INFO` is one that shows nothing. */
export async function readInfo(link: RedisLink, ...section: string[]): Promise<Info> {
  const text = await link.ask((client) =>
    client.info(...section).catch((error: unknown) => {
      if (isUnknownCommand(error)) return '';
      throw error;
    }),
  );
  return Object.fromEntries(
    Array.from(text.matchAll(/^(\w+):(.*)$/gm), ([, name, value]) => [name, value]),
  ) as Info;
}

function problemWith(info: Info, checked: boolean): string | undefined {
  if (info.garnet_version) {
    return 'is Garnet, whose scripts are not atomic by default. Use another server for locks.';
  }
  if (info.role === 'active-replica') {
    return 'is one of several masters, and each would grant the same lock. Use a server with one master.';
  }
  if (checked && !identityIn(info.run_id)) {
    return `shows no run_id of its own in INFO, so the lock store cannot notice a failover, after which a lock could have two holders. To accept that, add "failover=unchecked" to the store's URL, or failover: 'unchecked' to its options.`;
  }
  return undefined;
}
