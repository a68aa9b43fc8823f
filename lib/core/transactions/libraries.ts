// Libraries are known by the members of their classes, and never imported. So a second copy of
// one, or a bundle that has renamed its classes, makes no difference.
import type { Library } from './library.js';
import { wrap } from './wrap.js';

interface PrismaClient {
  readonly $connect?: unknown;
  readonly $parent?: PrismaClient;
}

interface ZenStackClient {
  readonly $qb: { readonly isTransaction: boolean };
}

interface QueryRunner {
  readonly connection: { readonly manager: EntityManager };
  readonly isTransactionActive: boolean;
  readonly isReleased: boolean;
  readonly broadcaster?: object;
}

interface EntityManager {
  readonly connection: QueryRunner['connection'];
  readonly queryRunner?: QueryRunner;
}

interface MikroManager {
  readonly config: unknown;
  getTransactionContext(): object | undefined;
  getEventManager(): object;
}

interface SequelizeTransaction {
  readonly sequelize: { getQueryInterface(): object };
  readonly parent?: object;
  readonly finished?: string;
  /** Since version 7. */
  readonly afterRollback?: unknown;
  afterCommit(hook: () => void): void;
}

interface KnexTransaction {
  readonly client: { readonly config: unknown };
  readonly isTransaction?: boolean;
  readonly parentTransaction?: object;
  readonly executionPromise: Promise<unknown>;
  isCompleted(): boolean;
}

interface Kysely {
  readonly isTransaction: boolean;
  getExecutor(): { readonly adapter: unknown };
}

interface MongoSession {
  readonly clientOptions: unknown;
  inTransaction(): boolean;
}

interface TransactionHost {
  readonly tx: unknown;
  isTransactionActive(): boolean;
}

export const prisma: Library = {
  name: 'Prisma',
  method: '$transaction',
  members: ['$transaction', '$queryRaw', '$connect'],
  mixesContexts: true,
  // A transaction is the client with some of its members hidden.
  handleOf: (client: PrismaClient) => (client.$connect ? undefined : client),
  databaseOf(client: PrismaClient) {
    while (client.$parent && client.$parent !== client) client = client.$parent;
    return client;
  },
};

const sequelizeListeners = new WeakMap<object, () => void>();

function activeIn(host: TransactionHost): unknown {
  return host.isTransactionActive() ? host.tx : undefined;
}

export const LIBRARIES: readonly Library[] = [
  // It has all of Prisma's members, and so comes before it.
  {
    name: 'ZenStack',
    method: '$transaction',
    members: ['$transaction', '$queryRaw', '$qb'],
    handleOf: ({ $qb }: ZenStackClient) => ($qb.isTransaction ? $qb : undefined),
    joins: () => true,
  },
  prisma,
  {
    name: 'TypeORM',
    method: 'transaction',
    members: ['transaction', 'getRepository', 'withRepository'],
    entrances: [
      {
        members: ['createQueryRunner', 'createEntityManager'],
        to: ['manager', 'createEntityManager'],
      },
    ],
    passed: [
      ['transaction', 'getRepository', 'withRepository'],
      ['createQueryBuilder', 'findOneByOrFail', 'metadata'],
      ['startTransaction', 'commitTransaction', 'createTable'],
    ],
    handleOf: (passed: EntityManager | QueryRunner) =>
      'isTransactionActive' in passed ? passed : passed.queryRunner,
    // `typeorm-transactional` makes the data source's manager that of the running transaction.
    ambient: ({ connection }: EntityManager) => connection.manager.queryRunner,
    endings: {
      begin: 'startTransaction',
      commit: 'commitTransaction',
      rollback: 'rollbackTransaction',
      close: 'release',
      isOpen: (runner: QueryRunner) => runner.isTransactionActive && !runner.isReleased,
      databaseOf: (runner: QueryRunner) => runner.connection,
      onCommit(runner: QueryRunner, committed) {
        if (!runner.broadcaster) return;
        wrap(runner.broadcaster, 'broadcast', (broadcast, args) => {
          if (args[0] === 'AfterTransactionCommit' && !runner.isTransactionActive) committed();
          return broadcast(...args);
        });
      },
    },
  },
  {
    name: 'MikroORM',
    method: 'transactional',
    members: ['transactional', 'getTransactionContext', 'getUnitOfWork'],
    entrances: [{ members: ['getMetadata', 'checkConnection', 'discoverEntity'], to: ['em'] }],
    handleOf: (em: MikroManager) => em.getTransactionContext(),
    databaseOf: (em: MikroManager) => em.config,
    outerOf(em: MikroManager, [, options]: [unknown, { propagation?: string; ctx?: object }?]) {
      if (options?.propagation === 'requires_new') return undefined;
      return options?.ctx ?? em.getTransactionContext();
    },
    joins: (_, handle, outer) => handle === outer,
    // Each transaction has an entity manager and an event manager of its own.
    intercept(em: MikroManager, attempt, inside) {
      wrap(em, 'flush', (flush, args) => inside(() => flush(...args)));
      wrap(em.getEventManager(), 'dispatchEvent', (dispatch, args) => {
        // Before the application's own hooks, which may throw or want the same keys.
        if (args[0] === 'afterTransactionCommit') attempt.end(true);
        if (args[0] !== 'beforeTransactionCommit') return dispatch(...args);
        return Promise.resolve(dispatch(...args)).then(() => attempt.beforeCommit());
      });
    },
  },
  {
    name: 'Sequelize',
    method: 'transaction',
    members: ['transaction', 'authenticate', 'getQueryInterface'],
    passed: [['commit', 'rollback', 'afterCommit', 'prepareEnvironment']],
    handleOf: (transaction) => transaction,
    // Since version 7.
    ambient: (client: { getCurrentClsTransaction?(): unknown }) =>
      client.getCurrentClsTransaction?.(),
    endings: {
      commit: 'commit',
      rollback: 'rollback',
      isOpen: (transaction: SequelizeTransaction) => !transaction.finished,
      databaseOf: (transaction: SequelizeTransaction) => transaction.sequelize,
      parentOf: (transaction: SequelizeTransaction) => transaction.parent,
      onCommit(transaction: SequelizeTransaction, committed) {
        if (transaction.afterRollback) return transaction.afterCommit(committed);
        // In version 6, those hooks also run after a commit that has failed.
        sequelizeListeners.set(transaction, committed);
        wrap(
          transaction.sequelize.getQueryInterface(),
          'commitTransaction',
          async (commit, args) => {
            const result = await commit(...args);
            sequelizeListeners.get(args[0] as object)?.();
            return result;
          },
        );
      },
    },
  },
  {
    name: 'Drizzle',
    method: 'transaction',
    members: ['transaction', 'selectDistinct', 'insert'],
    handleOf: (db: { rollback?: unknown }) => (db.rollback ? db : undefined),
  },
  {
    name: 'Knex',
    method: 'transaction',
    members: ['transaction', 'acquireConnection', 'queryBuilder'],
    entrances: [{ members: ['transactionProvider', 'queryBuilder'], to: ['context.client'] }],
    passed: [['transactionProvider', 'queryBuilder']],
    handleOf: (trx: KnexTransaction) => (trx.isTransaction ? trx : undefined),
    endings: {
      commit: 'commit',
      rollback: 'rollback',
      isOpen: (trx: KnexTransaction) => !trx.isCompleted(),
      databaseOf: (trx: KnexTransaction) => trx.client.config,
      parentOf: (trx: KnexTransaction) => trx.parentTransaction,
      outcomeOf: (trx: KnexTransaction) => trx.executionPromise,
    },
  },
  {
    name: 'Kysely',
    method: 'execute',
    members: ['execute', 'setIsolationLevel'],
    entrances: [{ members: ['selectFrom', 'isTransaction'], to: ['transaction'] }],
    passed: [['selectFrom', 'isTransaction']],
    handleOf: (db: Kysely) => (db.isTransaction ? db : undefined),
    databaseOf: (_, trx: Kysely) => trx.getExecutor().adapter,
  },
  {
    name: 'postgres.js',
    method: 'begin',
    members: ['begin', 'unsafe', 'listen'],
    savepoints: ['savepoint', 'begin'],
    awaitsArrays: true,
    passed: [['savepoint', 'unsafe']],
    handleOf: (sql) => sql,
    // Since version 4, a callback can roll back and still succeed.
    intercept(sql, attempt) {
      if (!('rollback' in sql)) return;
      wrap(sql, 'rollback', (rollback, args) =>
        Promise.resolve(rollback(...args)).finally(() => attempt.end(false)),
      );
    },
  },
  {
    name: 'MongoDB',
    method: 'withTransaction',
    members: ['withTransaction', 'inTransaction', 'endSession'],
    entrances: [
      { members: ['startSession', 'withSession', 'db'], to: ['startSession'] },
      {
        members: ['startSession', 'getClient', 'transaction'],
        to: ['startSession', 'withSession'],
      },
      { members: ['startSession', 'createConnection'], to: ['connections'] },
    ],
    handleOf: (session) => session,
    endings: {
      begin: 'startTransaction',
      commit: 'commitTransaction',
      rollback: 'abortTransaction',
      close: 'endSession',
      retriesCommit: true,
      isOpen: (session: MongoSession) => session.inTransaction(),
      databaseOf: (session: MongoSession) => session.clientOptions,
    },
  },
  // It is followed as well as the library below it, since its adapter may be for any.
  {
    name: '@nestjs-cls/transactional',
    method: 'withTransaction',
    members: ['withTransaction', 'withoutTransaction', 'isTransactionActive'],
    ambient: activeIn,
    outerOf: (host: TransactionHost, [propagation]) =>
      propagation === 'REQUIRES_NEW' ? undefined : activeIn(host),
    joins: ([propagation]) => propagation !== 'NESTED',
  },
];
