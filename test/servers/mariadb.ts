import { execFile } from 'node:child_process';
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { createConnection } from 'mysql2/promise';
import {
  type Deployment,
  deployment,
  freePort,
  scratchDirectory,
  ServerProcess,
} from './server-process.js';
import { Pair, type PairOptions } from './sql-pair.js';

/** Runs statements on a connection of their own. */
export async function mariaDbQuery(url: string, sql: string): Promise<Record<string, unknown>[]> {
  const connection = await createConnection({ uri: url, multipleStatements: true });
  connection.on('error', () => {});
  try {
    return (await connection.query(sql))[0] as Record<string, unknown>[];
  } finally {
    await connection.end();
  }
}

/** The path of MySQL's own server, to run the tests on it in place of MariaDB. */
export const MYSQLD = process.env.TEST_MYSQLD;

/** One MariaDB server with default durability. `settings` are its command-line options. */
export async function startMariaDb(settings: readonly string[] = []): Promise<Deployment> {
  const port = await freePort();
  const directory = scratchDirectory('mariadb');
  const env = { ...process.env, PATH: `${process.env.PATH}:/usr/sbin` };
  const common = [
    '--no-defaults',
    `--datadir=${join(directory, 'data')}`,
    `--tmpdir=${directory}`,
    ...(MYSQLD
      ? ['--mysqlx=0', '--secure-file-priv=NULL', '--skip-log-bin']
      : ['--innodb-log-file-size=32M']),
    '--skip-name-resolve',
    ...(process.getuid?.() === 0 ? ['--user=root'] : []),
  ];
  const install = ['--auth-root-authentication-method=normal', '--skip-test-db'];
  if (MYSQLD) {
    const script = join(directory, 'users.sql');
    writeFileSync(script, `CREATE USER root; GRANT ALL ON *.* TO root WITH GRANT OPTION;`);
    await promisify(execFile)(MYSQLD, [
      ...common,
      '--initialize-insecure',
      `--init-file=${script}`,
    ]);
  } else {
    await promisify(execFile)('mariadb-install-db', [...common, ...install], { env });
  }

  const address = `mysql://root@127.0.0.1:${port}`;
  const network = [`--port=${port}`, '--bind-address=127.0.0.1', '--socket=server.sock'];
  const server = await new ServerProcess({
    command: MYSQLD ?? 'mariadbd',
    args: [...common, ...network, ...settings],
    port,
    directory,
    ready: () => mariaDbQuery(address, 'CREATE DATABASE IF NOT EXISTS locks').then(Boolean),
    spawn: { env },
  }).start();
  return deployment(`${address}/locks`, [server]);
}

const REPLICATION = MYSQLD
  ? { status: 'SHOW BINARY LOG STATUS', change: 'CHANGE REPLICATION SOURCE', prefix: 'SOURCE' }
  : { status: 'SHOW MASTER STATUS', change: 'CHANGE MASTER', prefix: 'MASTER' };

/** A primary and a replica, behind an address that moves when the replica is promoted. */
export async function startMariaDbPair(options: PairOptions = {}): Promise<Pair> {
  const start = (id: number) =>
    startMariaDb([`--server-id=${id}`, '--log-bin=log', '--relay-log=relay', '--skip-slave-start']);
  const [first, second] = await Promise.all([start(1), start(2)]);
  const urlAt = (port: number): string => `mysql://root@127.0.0.1:${port}/locks`;
  return Pair.of(
    first.nodes[0]!,
    second.nodes[0]!,
    {
      urlAt,
      async follow(replica, port) {
        // Clients that are still connected must not write to it.
        await replica.kill();
        await replica.start();
        const { script, file, position } = await snapshot(urlAt(port));
        const { change, prefix } = REPLICATION;
        await mariaDbQuery(
          urlAt(replica.port),
          `SET GLOBAL read_only = 1; DROP DATABASE locks; CREATE DATABASE locks; USE locks; ${script}
         ${change} TO ${prefix}_HOST = '127.0.0.1', ${prefix}_PORT = ${port}, ${prefix}_USER = 'root',
           ${prefix}_LOG_FILE = '${file}', ${prefix}_LOG_POS = ${position};
         START REPLICA`,
        );
      },
      promote: (replica) =>
        mariaDbQuery(
          urlAt(replica.port),
          'STOP REPLICA; RESET REPLICA ALL; SET GLOBAL read_only = 0',
        ),
      query: mariaDbQuery,
    },
    options,
  );
}

/** The statements that rebuild a database, and the place in its log at which they were true. */
async function snapshot(url: string) {
  const connection = await createConnection({ uri: url, rowsAsArray: true });
  const rows = async (sql: string) => (await connection.query(sql))[0] as any[][];
  try {
    await rows('FLUSH TABLES WITH READ LOCK');
    const [file, position] = (await rows(REPLICATION.status))[0]!;
    let script = '';
    for (const [table] of await rows('SHOW TABLES')) {
      script += `${(await rows(`SHOW CREATE TABLE ${table}`))[0]![1]};`;
      const all = await rows(`SELECT * FROM ${table}`);
      if (all.length > 0) script += connection.format(`INSERT INTO ${table} VALUES ?;`, [all]);
    }
    return { script, file, position };
  } finally {
    await connection.end();
  }
}
