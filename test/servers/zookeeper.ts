import { once } from 'node:events';
import { readdirSync, rmSync, statSync, writeFileSync } from 'node:fs';
import { type AddressInfo, connect, createServer } from 'node:net';
import { join } from 'node:path';
import { pipeline } from 'node:stream';
import { text } from 'node:stream/consumers';
import { fileURLToPath } from 'node:url';
import {
  type Deployment,
  deployment,
  freePort,
  scratchDirectory,
  ServerProcess,
} from './server-process.js';

/** A class path of jars that Debian installs, with a logger that they can use. */
function classPath(...jars: string[]): string {
  return [...jars, 'slf4j-simple'].map((jar) => `/usr/share/java/${jar}.jar`).join(':');
}

/** To run the tests on another version, name its class path. */
const SERVER_CLASS_PATH = process.env.TEST_ZOOKEEPER_JARS ?? classPath('zookeeper');

const CURATOR_CLASS_PATH = classPath(
  'curator-recipes',
  'curator-framework',
  'curator-client',
  'guava',
  'zookeeper',
);

/** Starts in half the time, at some cost in peak speed. */
const QUICK_JVM = ['-XX:+UseSerialGC', '-XX:TieredStopAtLevel=1', '-XX:-UsePerfData'];

const QUIET_LOG = '-Dorg.slf4j.simpleLogger.defaultLogLevel=error';

/** The command that runs a Java source file with Curator and ZooKeeper at hand. */
export function javaProgram(source: URL, jvm = QUICK_JVM): [string, ...string[]] {
  return ['java', ...jvm, QUIET_LOG, '-cp', CURATOR_CLASS_PATH, fileURLToPath(source)];
}

export interface ZooKeeperSetup {
  /** Lines of `zoo.cfg`. They override the defaults. */
  settings?: readonly string[];
  /** Flags for the JVM. */
  jvm?: readonly string[];
  /** Fills the data directory before the first start. */
  seed?: (directory: string) => void | Promise<void>;
}

/** Runs one of the server's four-letter commands, such as `srvr`. */
export function fourLetters({ port }: { port: number }, command: string): Promise<string> {
  const socket = connect({ port, host: '127.0.0.1', timeout: 2000 });
  socket.on('timeout', () => socket.destroy(new Error(`No answer to ${command}.`)));
  socket.write(command);
  return text(socket);
}

/** `leader`, `follower` or `standalone`, and nothing while it does not serve. */
export async function modeOf(node: { port: number }): Promise<string | undefined> {
  return /Mode: (\w+)/.exec(await fourLetters(node, 'srvr').catch(() => ''))?.[1];
}

export async function startZooKeeper(setup: ZooKeeperSetup = {}): Promise<Deployment> {
  const server = await startServer(setup);
  return deployment(`zookeeper://127.0.0.1:${server.port}`, [server]);
}

export interface EnsembleSetup extends ZooKeeperSetup {
  /** The port at which the server `from` finds the server `to`, should that lead. */
  route?: (from: number, to: number, port: number) => Promise<number>;
}

/** Three servers. `modeOf` tells which one leads. */
export async function startZooKeeperEnsemble(setup: EnsembleSetup = {}): Promise<Deployment> {
  const peers = await Promise.all(
    [0, 1, 2].map(async () => ({ quorum: await freePort(), election: await freePort() })),
  );
  const starting = peers.map(async (_, from) => {
    const members = peers.map(async ({ quorum, election }, to) => {
      const route = from === to ? undefined : setup.route;
      const port = route ? await route(from, to, await patientRelay(quorum)) : quorum;
      return `server.${to + 1}=127.0.0.1:${port}:${election}`;
    });
    return startServer({
      ...setup,
      settings: [...(await Promise.all(members)), ...(setup.settings ?? [])],
      seed: (directory) => writeFileSync(join(directory, 'myid'), String(from + 1)),
    });
  });
  const nodes = await Promise.all(starting);
  return deployment(`zookeeper://${nodes.map(({ port }) => `127.0.0.1:${port}`).join()}`, nodes);
}

/**
 * A follower that comes before its new leader listens expects to be refused, and tries again. Behind
 * a proxy it would be accepted and dropped, which spoils the election, so this tries again for it.
 */
async function patientRelay(port: number): Promise<number> {
  const relay = createServer({ noDelay: true }, (follower) => {
    follower.on('error', () => {});
    const dial = (triesLeft: number) => {
      const leader = connect({ port, host: '127.0.0.1', noDelay: true });
      leader.once('connect', () => {
        triesLeft = 0;
        if (follower.destroyed) leader.destroy();
        else pipeline(follower, leader, follower, () => {});
      });
      leader.on('error', () => {
        if (triesLeft > 0) setTimeout(dial, 50, triesLeft - 1);
        else follower.destroy();
      });
    };
    dial(100);
  });
  await once(relay.listen(0, '127.0.0.1').unref(), 'listening');
  return (relay.address() as AddressInfo).port;
}

async function startServer(setup: ZooKeeperSetup): Promise<ServerProcess> {
  const { settings = [], jvm = QUICK_JVM, seed } = setup;
  const port = await freePort();
  const directory = scratchDirectory('zookeeper');
  const defaults = [
    `dataDir=${directory}`,
    `clientPort=${port}`,
    'clientPortAddress=127.0.0.1',
    // Short ticks allow a short ttl, and the limits leave room for a loaded machine.
    'tickTime=200',
    'maxSessionTimeout=120000',
    'initLimit=25',
    'syncLimit=10',
    'maxClientCnxns=0',
    'preAllocSize=4096',
    'admin.enableServer=false',
    '4lw.commands.whitelist=srvr,mntr,wchp,dump',
  ];
  writeFileSync(join(directory, 'zoo.cfg'), [...defaults, ...settings, ''].join('\n'));
  await seed?.(directory);
  const args = [
    '-Xmx512m',
    QUIET_LOG,
    // How soon the parents of a crashed client's tickets go. The default is a minute.
    '-Dznode.container.checkIntervalMs=250',
    ...jvm,
    '-cp',
    SERVER_CLASS_PATH,
    'org.apache.zookeeper.server.quorum.QuorumPeerMain',
    'zoo.cfg',
  ];
  const ready = async (): Promise<boolean> => (await modeOf({ port })) !== undefined;
  const prepare = () => removeEmptyLogs(directory);
  return new ServerProcess({ command: 'java', args, port, directory, ready, prepare }).start();
}

/** A kill can leave a log with no header, on which servers before 3.9.3 do not start. */
function removeEmptyLogs(directory: string): void {
  for (const file of readdirSync(directory, { recursive: true, encoding: 'utf8' })) {
    const path = join(directory, file);
    if (/\blog\.[\da-f]+$/.test(file) && statSync(path).size === 0) rmSync(path);
  }
}
