import { execFileSync } from 'node:child_process';
import { randomBytes } from 'node:crypto';
import { rmSync } from 'node:fs';
import { join } from 'node:path';
import { afterAll, beforeAll, onTestFinished } from 'vitest';
import type { LockStore } from '../../../lib/core/store/contract.js';
import { ContractFixture } from '../../../lib/testing/contract-fixture.js';
import { type Deployment, scratchDirectory } from '../../servers/server-process.js';
import { FaultyProxy } from '../../support/proxy.js';

export type Query = (sql: string) => Promise<any[]>;

/** What the tests that both databases share need to know of one. */
export interface Database {
  readonly server: Deployment;
  /** The server's certificate, which is its own authority and is for `localhost`. */
  readonly certificate: string;
  /** TypeORM's name for it. */
  readonly type: 'postgres' | 'mariadb';
  /** An expression for the bytes of this hex text. */
  readonly bytes: (hex: string) => string;
  readonly Store: {
    new (options: {
      url?: string;
      pool?: any;
      dataSource?: any;
      table?: string;
      throwaway?: boolean;
    }): LockStore;
    createTableSql(table?: string): string;
  };
  /** As the administrator, on a new connection. */
  readonly query: Query;
  /** An application's pool of two connections, with settings that would trip up the store. */
  createPool(url: string): {
    pool: unknown;
    take: () => Promise<Connection>;
    setPassword: (password: string) => void;
  };
  /** Creates a user who may not create tables. */
  createUser(name: string, password: string): Promise<unknown>;
  /** Makes the insert of a ticket with serial 777 sleep after it has worked out its values. */
  slowDownInserts(table: string): Promise<unknown>;
  alterUser(name: string, change: { password?: string; connections?: number }): Promise<unknown>;
  connectionsOf(user: string): Promise<unknown[]>;
  killConnections(user: string): Promise<unknown>;
  /** Queries that return a row for each session that sleeps, or that waits for a row. */
  readonly sessions: { sleeping: string; blocked: string };
}

export interface Connection {
  readonly query: Query;
  release(): void;
}

/** A server for all the tests of a file or group. */
export function useServer(start: () => Promise<Deployment>): Deployment {
  const server = {} as Deployment;
  beforeAll(async () => void Object.assign(server, await start()));
  afterAll(() => server.stop?.());
  return server;
}

export function useCertificate(): { cert: string; key: string } {
  const directory = scratchDirectory('tls');
  const [cert, key] = [join(directory, 'server.crt'), join(directory, 'server.key')];
  const request = 'req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=localhost'.split(' ');
  beforeAll(() => {
    execFileSync('openssl', [...request, '-out', cert, '-keyout', key], { stdio: 'pipe' });
  });
  afterAll(() => rmSync(directory, { recursive: true }));
  return { cert, key };
}

export function uniqueName(): string {
  return `t${randomBytes(6).toString('hex')}`;
}

/** A table of the test's own, and a way to make clients that have no core above them. */
export function ownTable({ Store, server }: Database) {
  const table = uniqueName();
  const store = new Store({ url: server.url, table });
  const raw = (ttl?: number, url = server.url) => {
    const fixture = new ContractFixture(new Store({ url, table }), 0);
    onTestFinished(() => fixture.close());
    return Object.assign(fixture, { namespace: 'lock' }).raw(ttl);
  };
  return { table, store, raw };
}

export async function proxyTo({ url, nodes }: Deployment) {
  const proxy = await FaultyProxy.to(nodes[0].port);
  onTestFinished(() => proxy.stop());
  return Object.assign(proxy, { url: url.replace(`:${nodes[0].port}`, `:${proxy.port}`) });
}

/** Notes in the table's marker that a replica was seen, as an instance would. */
export function markAsReplicated({ query }: Database, table: string) {
  return query(`UPDATE ${table} SET version = 1, queue = replace(queue, '{"server"', '{"replicated":true,"server"')
    WHERE queue LIKE '{"server"%'`);
}

export function asUser(url: string, login: string): string {
  // MySQL's default login needs this where there is no TLS.
  return `${url.replace(/\/\/\w+@/, () => `//${login}@`)}?allowPublicKeyRetrieval=true`;
}

export function outages({ seen }: { seen: { type: string }[] }) {
  return seen.filter(({ type }) => type === 'store-down');
}

/** A query for the rows that stand for keys. The names of all others start with the byte 255. */
export function keyRows(table: string): string {
  return `SELECT name, queue FROM ${table} WHERE name < '~'`;
}
