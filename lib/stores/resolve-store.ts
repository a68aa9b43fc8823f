import { LockConfigError } from '../base/errors.js';
import type { LockStore } from '../core/store/contract.js';
import { refuseNodeRedis } from './driver.js';
import { MemoryStore } from './memory/memory.store.js';

type StoreFactory = (url: string) => Promise<LockStore>;

/** The stores by URL scheme. Each one's code is loaded only when it is used. */
const STORES: [schemes: RegExp, create: StoreFactory][] = [
  [/^memory$/, async () => new MemoryStore()],
  [
    /^rediss?(\+sentinel|\+cluster)?$/,
    async (url) => new (await import('./redis/index.js')).RedisStore({ url }),
  ],
  [
    /^rediss?\+quorum$/,
    async (url) => new (await import('./redis/index.js')).RedisQuorumStore({ urls: [url] }),
  ],
  [
    /^zookeeper$/,
    async (url) => new (await import('./zookeeper/index.js')).ZooKeeperStore({ url }),
  ],
  [/^(mysql|mariadb)$/, async (url) => new (await import('./sql/mysql.js')).MySqlStore({ url })],
  [
    /^postgres(ql)?$/,
    async (url) => new (await import('./sql/postgres.js')).PostgresStore({ url }),
  ],
];

const NOT_A_STORE = 'The lock option "store" must be a URL string or a store object.';

const CHOICES =
  'redis://, rediss://, redis+sentinel://, redis+cluster://, redis+quorum://, zookeeper://, mysql://, postgres://, or memory:// for a single process';

/** The store for a URL or a store object, or else for the variable `DISTRIBUTED_LOCK_URL`. */
export async function resolveStore(store: string | LockStore | undefined): Promise<LockStore> {
  const choice = store ?? process.env.DISTRIBUTED_LOCK_URL ?? '';
  if (typeof choice !== 'string') {
    if (Object(choice) !== choice) throw new LockConfigError(NOT_A_STORE);
    // It has a `connect` too, in TypeORM 0.3.
    if ('createQueryRunner' in choice) {
      throw new LockConfigError(
        'The lock option "store" takes a DataSource wrapped, as in new PostgresStore({ dataSource }) or new MySqlStore({ dataSource }).',
      );
    }
    if (typeof choice.connect === 'function' && !('on' in choice)) return choice;
    refuseNodeRedis(choice);
    throw new LockConfigError(
      `${NOT_A_STORE} Wrap a client or pool, as in new RedisStore({ client }).`,
    );
  }
  const url = choice.trim();
  if (url === '') {
    throw new LockConfigError(
      `No lock store is set. Give the "store" option or the variable DISTRIBUTED_LOCK_URL a URL: ${CHOICES}.`,
    );
  }
  // Docker's --env-file, for one, passes the quotes on.
  if (/^["']/.test(url)) {
    throw new LockConfigError(
      `The lock store's URL starts with a quotation mark. Remove the quotes.`,
    );
  }
  const scheme = /^((?:jdbc:)?[a-z][\w+-]*):\/\//i.exec(url)?.[1]?.toLowerCase();
  const create = STORES.find(([schemes]) => schemes.test(scheme ?? ''))?.[1];
  if (create) return create(url);
  throw new LockConfigError(
    `The lock store's URL starts with ${scheme ? `"${scheme}://"` : 'no scheme'}. Use ${CHOICES}.`,
  );
}
