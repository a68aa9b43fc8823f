import { hash } from 'node:crypto';
import { posix } from 'node:path';
import { systemClock } from '../../base/clock.js';
import { LockConfigError } from '../../base/errors.js';
import { quote } from '../../base/text.js';
import type { Ticket } from '../../core/store/contract.js';
import type { Link } from './client/link.js';
import { Code, create, found, refusal, remove, write } from './client/protocol.js';
import { encodeKey, namePrefix, RESERVED } from './layout.js';

export const SECOND = 1000;
export const HOUR = 3600 * SECOND;
const READ_PERMISSION = 1;

/**
 * Where one namespace's locks are: `<chroot>/<namespace>/<key>/<ticket>`. The store's own nodes
 * start with `~`, as no encoded key does, and are made when first needed.
 */
export class Namespace {
  readonly root: string;
  readonly wipes: string;
  readonly expiry: string;
  private timing: { link: Link; time: Promise<number> } | undefined;
  /** The containers that are being looked for or made, by path. */
  private readonly creations = new Map<string, Promise<unknown>>();

  constructor(
    readonly chroot: string,
    namespace: string,
    private readonly hasPassword: boolean,
  ) {
    this.root = `${chroot}/${namespace}`;
    this.wipes = `${this.root}/~wipes`;
    this.expiry = `${this.root}/~expiry`;
    if (`${this.root}/`.startsWith('/zookeeper/')) {
      throw new LockConfigError(
        'ZooKeeper keeps "/zookeeper" for itself. Choose another "namespace", or another chroot in the URL.',
      );
    }
  }

  parentOf(key: string): string {
    return `${this.root}/${encodeKey(key)}`;
  }

  reservationOf(ticket: Ticket): string {
    return `${this.parentOf(ticket.key)}/${namePrefix(ticket)}${RESERVED}`;
  }

  /** Spread over 256 directories, so that ZooKeeper's own tools can still list each of them. */
  recordOf(name: string): string {
    return `${this.root}/~records/${hash('sha256', name).slice(0, 2)}/${encodeKey(name)}`;
  }

  /** The expiry index's directory for a time. Its name is the time in seconds, rounded up. */
  secondOf(time: number): string {
    const second = Math.ceil(time / SECOND);
    return `${this.expiry}/${Math.floor((second * SECOND) / HOUR)}/${second}`;
  }

  /**
   * Makes the namespace's node if it is missing, and checks that locks can be kept in it. The node
   * is persistent, since its ACL is what keeps strangers out and shows a password to be wrong.
   */
  async prepare(link: Link): Promise<void> {
    const { root, chroot } = this;
    const probe = [create(`${root}/~probe`), remove(`${root}/~probe`)];
    let { code } = await link.transact(probe);
    if (code === Code.noNode) ({ code } = await link.transact([create(root)]));
    if (code === Code.nodeExists) ({ code } = await link.transact(probe));
    if (code === Code.noNode && chroot) {
      throw new LockConfigError(
        `The chroot ${quote(chroot)} does not exist in ZooKeeper. Correct the URL's path, or create the node, as with "create" in zkCli.sh.`,
      );
    }
    if (code !== Code.ok) throw refusal(code, root);

    // A stranger who can create a key's parent can delete the tickets in it.
    const acl = this.hasPassword ? await link.acl(root) : [];
    if (acl.some(({ scheme, perms }) => scheme === 'world' && perms > READ_PERMISSION)) {
      throw new LockConfigError(
        `Any ZooKeeper client may change ${quote(root)}, so the URL's password would protect nothing. Choose another "namespace", or restrict the node in zkCli.sh: "addauth digest USER:PASSWORD", then "setAcl ${root} auth::cdrwa".`,
      );
    }
  }

  /**
   * The leader's wall clock, which it tells only as the time of a write. The write also makes the
   * reads that are sent behind it see every earlier transaction, whoever made it.
   */
  time(link: Link): Promise<number> {
    // Calls of one moment share the write, as no answer can arrive between them.
    if (this.timing?.link !== link) {
      this.timing = { link, time: this.writeClock(link) };
      systemClock.nextTick(() => (this.timing = undefined));
    }
    return this.timing.time;
  }

  /** Makes one of the store's own nodes, with all that is above it, unless someone else has. */
  async ensure(link: Link, path: string, data = ''): Promise<void> {
    await this.prepare(link);
    await this.makeParents(link, [path]);
    const { code } = await link.transact([create(path, 'persistent', data)]);
    if (code !== Code.ok && code !== Code.nodeExists) throw refusal(code, path);
  }

  /** Makes the containers that these nodes need above them. An empty one may go at any time. */
  async makeParents(link: Link, paths: readonly string[]): Promise<void> {
    const parents = new Set(paths.flatMap((path) => this.ancestorsOf(path)));
    // The server takes them in the order sent, so each finds its own parent.
    const creations = Array.from(parents, (path) => {
      const creation = this.creations.get(path) ?? this.makeContainer(link, path);
      this.creations.set(path, creation);
      return creation;
    });
    await Promise.all(creations);
  }

  private async writeClock(link: Link): Promise<number> {
    const clock = `${this.root}/~clock`;
    for (;;) {
      const { code, time } = await link.transact([write(clock, '')]);
      if (code === Code.ok) return time;
      if (code !== Code.noNode) throw refusal(code, clock);
      await this.ensure(link, clock);
    }
  }

  private async makeContainer(link: Link, path: string): Promise<void> {
    try {
      if (await link.read(path)) return;
      // The server removes only a container that has had a child, and the real one may never come.
      const child = `${path}/~`;
      const steps = [create(path, 'container'), create(child), remove(child)];
      const { code } = await link.transact(steps);
      if (code !== Code.nodeExists) found(code, path);
    } finally {
      this.creations.delete(path);
    }
  }

  /** Those below the namespace's node, from the top down. */
  private ancestorsOf(path: string): string[] {
    const parent = posix.dirname(path);
    return parent === this.root ? [] : [...this.ancestorsOf(parent), parent];
  }
}
