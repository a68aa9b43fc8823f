import { execFile } from 'node:child_process';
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

/** One MariaDB server with default durability. `settings` are its command-line options. */
export async function startMariaDb(settings: readonly string[] = []): Promise<Deployment> {
  const port = await freePort();
  const directory = scratchDirectory('mariadb');
  const env = { ...process.env, PATH: `${process.env.PATH}:/usr/sbin` };
  const common = [
    '--no-defaults',
    `--datadir=${join(directory, 'data')}`,
    `--tmpdir=${directory}`,
    '--innodb-log-file-size=32M',
    '--skip-name-resolve',
    ...(process.getuid?.() === 0 ? ['--user=root'] : []),
  ];
  const install = ['--auth-root-authentication-method=normal', '--skip-test-db'];
  await promisify(execFile)('mariadb-install-db', [...common, ...install], { env });

  const address = `mysql://root@127.0.0.1:${port}`;
  const network = [`--port=${port}`, '--bind-address=127.0.0.1', '--socket=server.sock'];
  const server = await new ServerProcess({
    command: 'mariadbd',
    args: [...common, ...network, ...settings],
    port,
    directory,
    ready: () => mariaDbQuery(address, 'CREATE DATABASE IF NOT EXISTS locks').then(Boolean),
    spawn: { env },
  }).start();
  return deployment(`${address}/locks`, [server]);
}
