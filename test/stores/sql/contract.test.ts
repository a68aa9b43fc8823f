import { describe, it } from 'vitest';
import { MySqlStore } from '../../../lib/stores/sql/mysql.js';
import { PostgresStore } from '../../../lib/stores/sql/postgres.js';
import { testStoreContract } from '../../../lib/testing/store-contract.js';
import { startMariaDb } from '../../servers/mariadb.js';
import { startPgBouncer, startPostgres } from '../../servers/postgres.js';
import { storeSuite } from '../../support/store-suite.js';
import { useServer } from './support.js';

// The servers' suites run side by side, as each mostly waits for leases to end. No case crashes a
// server, so none waits for the disk, which other tests can keep busy for longer than a lease.
describe.concurrent('MariaDB', () => {
  const server = useServer(() => startMariaDb(['--innodb-flush-method=nosync']));
  describe('the contract', { concurrent: false }, () =>
    storeSuite(() => new MySqlStore({ url: server.url })),
  );
});

describe.concurrent('PostgreSQL', () => {
  const server = useServer(() => startPostgres(['fsync=off']));
  describe('the contract', { concurrent: false }, () =>
    storeSuite(() => new PostgresStore({ url: server.url })),
  );
});

describe.concurrent('PostgreSQL behind PgBouncer, with every transaction serializable', () => {
  const server = useServer(() =>
    startPgBouncer(['default_transaction_isolation=serializable', 'fsync=off']),
  );
  describe('the contract', { concurrent: false }, () =>
    testStoreContract({ it, store: () => new PostgresStore({ url: server.url }) }),
  );
});
