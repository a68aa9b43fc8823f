import { Cluster, Redis } from 'ioredis';
import { Redis as Redis5 } from 'ioredis5';
import { createPool } from 'mysql2/promise';
import pg from 'pg';
import { DataSource } from 'typeorm';
import { describe, expect, it } from 'vitest';
import type { LockStore } from '../../../lib/index.js';
import { RedisStore } from '../../../lib/stores/redis/index.js';
import { MySqlStore } from '../../../lib/stores/sql/mysql.js';
import { PostgresStore } from '../../../lib/stores/sql/postgres.js';
import { freePort } from '../../servers/server-process.js';

const address = { host: '127.0.0.1', port: await freePort() };
const login = { ...address, password: 'secret' };
const lazy = { ...login, lazyConnect: true };

/** The settings as the thread gets them. */
async function copyOf(store: LockStore): Promise<any> {
  const context = { namespace: 'lock', ttl: 10_000, timeout: 500, owner: 'a' };
  const connection = await store.connect({ ...context, notify() {}, recheck() {} });
  try {
    return structuredClone(connection.describe!().settings);
  } finally {
    await connection.close();
  }
}

describe("the thread gets the settings of a user's", () => {
  it.each([
    ['ioredis 6 client', () => new Redis({ ...lazy, retryStrategy: () => 1 })],
    ['ioredis 5 client', () => new Redis5({ ...lazy, reconnectOnError: () => true })],
    ['Cluster', () => new Cluster([address], { lazyConnect: true, redisOptions: login })],
  ])('%s', async (_, client) => {
    const { options } = await copyOf(new RedisStore({ client: client() }));
    expect(options.password).toBe('secret');
  });

  it('pg pool, with the key that the driver hides', async () => {
    const pool = new pg.Pool({ ...login, ssl: { key: 'private' }, log() {} });
    const settings = await copyOf(new PostgresStore({ pool, table: 'own' }));
    expect(settings.pool.options).toMatchObject({ ...login, ssl: { key: 'private' } });
    expect(await copyOf(new PostgresStore(settings))).toEqual(settings);
    expect(settings.table).toBe('own');
  });

  it('mysql2 pool', async () => {
    const pool = createPool({ ...login, database: 'shop', typeCast: (_, next) => next() });
    const settings = await copyOf(new MySqlStore({ pool }));
    expect(settings.pool.config.connectionConfig).toMatchObject({ ...login, database: 'shop' });
    expect(await copyOf(new MySqlStore(settings))).toEqual(settings);
  });

  it.each([
    ['postgres', PostgresStore],
    ['mariadb', MySqlStore],
  ] as const)('%s DataSource', async (type, Store) => {
    const entities = [class Order {}];
    const dataSource = new DataSource({ type, ...login, database: 'shop', entities });
    const settings = await copyOf(new Store({ dataSource }));
    expect(JSON.stringify(await copyOf(new Store(settings)))).toContain('secret');
  });
});
