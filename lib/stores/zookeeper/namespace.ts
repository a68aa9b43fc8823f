import { posix } from 'node:path';
import { systemClock } from '../../base/clock.js';
import { LockConfigError } from '../../base/errors.js';
import { quote } from '../../base/text.js';
import type { Link } from './client/link.js';
import { Code, create, found, refusal, remove, write } from './client/protocol.js';
import type { Layout } from './layout.js';

const READ_PERMISSION = 1;

/** The namespace's node, and the store's own nodes in it, which are made when first needed. */
export class Namespace {
  private timing: { link: Link; time: Promise<number> } | undefined;
  /** The containers that are being looked for or made, by path. */
  private readonly creations = new Map<string, Promise<unknown>>();

  constructor(
    readonly layout: Layout,
    private readonly hasPassword: boolean,
  ) {}

  /**
   * Makes the namespace's node if it is missing, and checks that locks can be kept in it. The node
   * is persistent, since its ACL is what keeps strangers out and shows a password to be wrong.
   */
  async prepare(link: Link): Promise<void> {
    const { root, chroot, probe: path } = this.layout;
    const probe = [create(path, 'persistent'), remove(path)];
    let { code } = await link.transact(probe);
    if (code === Code.noNode) ({ code } = await link.transact([create(root, 'persistent')]));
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

  /** Makes the containers that these nodes need above them. An empty one may go at any time. */
  async makeParents(link: Link, paths: readonly string[]): Promise<void> {
    const parents = [...new Set(paths.flatMap((path) => this.ancestorsOf(path)))];
    const unchecked = parents.filter((path) => !this.creations.has(path));
    const reading = link.statOfEach(unchecked);
    // The server takes them in the order sent, so each finds its own parent.
    unchecked.forEach((path, index) => {
      const creation = reading.then(
        async (stats) => stats[index] ?? this.createContainer(link, path),
      );
      this.creations.set(
        path,
        creation.finally(() => this.creations.delete(path)),
      );
    });
    await Promise.all(parents.map((path) => this.creations.get(path)!));
  }

  private async writeClock(link: Link): Promise<number> {
    const { clock } = this.layout;
    for (;;) {
      const { code, time } = await link.transact([write(clock, '')]);
      if (code === Code.ok) return time;
      if (code !== Code.noNode) throw refusal(code, clock);
      await this.prepare(link);
      const made = await link.transact([create(clock, 'persistent')]);
      if (made.code !== Code.ok && made.code !== Code.nodeExists) throw refusal(made.code, clock);
    }
  }

  private async createContainer(link: Link, path: string): Promise<void> {
    // The server removes only a container that has had a child, and the real one may never come.
    const child = `${path}/~`;
    const steps = [create(path, 'container'), create(child, 'persistent'), remove(child)];
    const { code } = await link.transact(steps);
    if (code !== Code.nodeExists) found(code, path);
  }

  /** Those below the namespace's node, from the top down. */
  private ancestorsOf(path: string): string[] {
    const parent = posix.dirname(path);
    return parent === this.layout.root ? [] : [...this.ancestorsOf(parent), parent];
  }
}
