import { execFile, execFileSync, type SpawnOptions, spawnSync } from 'node:child_process';
import { chownSync, existsSync, readdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { promisify } from 'node:util';
import pg from 'pg';
import { Pair, type PairOptions } from './sql-pair.js';
import {
  type Deployment,
  deployment,
  freePort,
  scratchDirectory,
  ServerProcess,
} from './server-process.js';

/** Runs statements on a connection of their own. */
export async function postgresQuery(url: string, sql: string): Promise<Record<string, unknown>[]> {
  const client = new pg.Client(url);
  client.on('error', () => {});
  try {
    await client.connect();
    return (await client.query(sql)).rows;
  } finally {
    await client.end();
  }
}

/** Each of PostgreSQL's processes leads a group of its own, so a signal has to go to each. */
class PostgresProcess extends ServerProcess {
  /** It refuses to start while a process of its last run is still dying. */
  override async start(): Promise<this> {
    for (let tries = 1; ; tries++) {
      try {
        return await super.start();
      } catch (error) {
        if (tries === 50 || !String(error).includes('still in use')) throw error;
        await sleep(100);
      }
    }
  }

  override freeze(): void {
    super.freeze();
    this.signalChildren('SIGSTOP');
  }

  override thaw(): void {
    this.signalChildren('SIGCONT');
    super.thaw();
  }

  override kill(signal: NodeJS.Signals = 'SIGKILL'): Promise<void> {
    if (signal === 'SIGKILL') this.killChildren();
    return super.kill(signal);
  }

  override discard(): void {
    this.killChildren();
    super.discard();
  }

  /** Frozen, the parent starts no more of them. */
  private killChildren(): void {
    super.freeze();
    this.signalChildren('SIGKILL');
  }

  private signalChildren(signal: NodeJS.Signals): void {
    const file = join(this.spec.directory, 'data', 'postmaster.pid');
    if (!this.running || !existsSync(file)) return;
    const parent = readFileSync(file, 'utf8').split('\n')[0]!;
    const children = spawnSync('pgrep', ['-P', parent], { encoding: 'utf8' }).stdout;
    for (const pid of children.match(/\d+/g) ?? []) {
      try {
        process.kill(Number(pid), signal);
      } catch {
        // It ended by itself.
      }
    }
  }
}

/** A directory and the options to run a server in it. Neither server agrees to run as root. */
function workplace(name: string): { directory: string; spawn: SpawnOptions } {
  const directory = scratchDirectory(name);
  // Debian keeps the servers off the path, PostgreSQL in a directory for each version.
  const root = '/usr/lib/postgresql';
  const versions = existsSync(root) ? readdirSync(root).sort((a, b) => Number(b) - Number(a)) : [];
  const paths = [...versions.map((version) => `${root}/${version}/bin`), '/usr/sbin'];
  const env = { ...process.env, LC_ALL: 'C', PATH: [process.env.PATH, ...paths].join(':') };
  if (process.getuid?.() !== 0) return { directory, spawn: { cwd: directory, env } };

  const [uid, gid] = ['-u', '-g'].map((flag) => Number(execFileSync('id', [flag, 'nobody'])));
  chownSync(directory, uid!, gid!);
  return { directory, spawn: { cwd: directory, env, uid, gid } };
}

/** One PostgreSQL server with default durability. `settings` are like `'work_mem=1MB'`. */
export async function startPostgres(settings: readonly string[] = []): Promise<Deployment> {
  const port = await freePort();
  const { directory, spawn } = workplace('postgres');
  const init = ['-D', 'data', '-U', 'postgres', '-A', 'trust', '-E', 'UTF8', '--no-sync'];
  await promisify(execFile)('initdb', init, spawn);
  // Only the administrator gets in without a password.
  const access = [
    'local all postgres trust',
    'host all,replication postgres 127.0.0.1/32 trust',
    'host all all 127.0.0.1/32 scram-sha-256',
  ];
  writeFileSync(join(directory, 'data', 'pg_hba.conf'), access.join('\n'));

  const server = await serverIn({ directory, spawn }, port, settings).start();
  return deployment(urlAt(port), [server]);
}

/** A primary and a streaming standby, behind an address that moves when the standby is promoted. */
export async function startPostgresPair(
  settings: readonly string[] = [],
  options: PairOptions = {},
): Promise<Pair> {
  // A standby that has lost its primary would otherwise take 5 s to see that it is promoted.
  const all = ['wal_retrieve_retry_interval=100ms', ...settings];
  const { nodes } = await startPostgres(all);
  const standby = serverIn(workplace('postgres'), await freePort(), all);
  return Pair.of(
    nodes[0]!,
    standby,
    {
      urlAt,
      async follow(replica, port) {
        await replica.kill();
        rmSync(join(replica.spec.directory, 'data'), { recursive: true, force: true });
        const copy = ['-D', 'data', '-d', urlAt(port), '-R', '--checkpoint=fast', '--no-sync'];
        await promisify(execFile)('pg_basebackup', copy, { ...replica.spec.spawn });
        await replica.start();
      },
      promote: (replica) => postgresQuery(urlAt(replica.port), 'SELECT pg_promote()'),
      query: postgresQuery,
    },
    options,
  );
}

function urlAt(port: number): string {
  return `postgres://postgres@127.0.0.1:${port}/postgres`;
}

function serverIn(
  { directory, spawn }: ReturnType<typeof workplace>,
  port: number,
  settings: readonly string[],
): ServerProcess {
  const base = [
    `port=${port}`,
    'listen_addresses=127.0.0.1',
    `unix_socket_directories=${directory}`,
  ];
  // A killed server leaves its shared memory behind, unless that is a file in its directory.
  const all = [...base, 'dynamic_shared_memory_type=mmap', 'max_connections=200', ...settings];
  return new PostgresProcess({
    command: 'postgres',
    args: ['-D', 'data', ...all.flatMap((setting) => ['-c', setting])],
    port,
    directory,
    ready: () => postgresQuery(urlAt(port), 'SELECT 1').then(Boolean),
    spawn,
  });
}

/** PgBouncer in transaction mode. The nodes are PgBouncer and the server behind it. */
export async function startPgBouncer(settings: readonly string[] = []): Promise<Deployment> {
  const { nodes } = await startPostgres(settings);
  const port = await freePort();
  const { directory, spawn } = workplace('pgbouncer');
  const configuration = `
    [databases]
    postgres = host=127.0.0.1 port=${nodes[0]!.port} user=postgres
    [pgbouncer]
    listen_addr = 127.0.0.1
    listen_port = ${port}
    unix_socket_dir =
    auth_type = any
    pool_mode = transaction
    default_pool_size = 3
    server_round_robin = 1
    server_login_retry = 1
  `;
  writeFileSync(join(directory, 'pgbouncer.ini'), configuration.replace(/^ +/gm, ''));

  const url = urlAt(port);
  const ready = (): Promise<boolean> => postgresQuery(url, 'SELECT 1').then(Boolean);
  const spec = { command: 'pgbouncer', args: ['pgbouncer.ini'], port, directory, ready, spawn };
  const pooler = new ServerProcess(spec);
  const both = deployment(url, [pooler, ...nodes]);
  await pooler.start().catch(async (error: unknown) => {
    await both.stop();
    throw error;
  });
  return both;
}
