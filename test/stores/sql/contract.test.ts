import { describe, it } from 'vitest';
import { MySqlStore } from '../../../lib/stores/sql/mysql.js';
import { PostgresStore } from '../../../lib/stores/sql/postgres.js';
import { testStoreContract } from '../../../lib/testing/store-contract.js';
import { startMariaDb } from '../../servers/mariadb.js';
import { startPgBouncer, startPostgres } from '../../servers/postgres.js';
import { storeSuite } from '../../support/store-suite.js';
import { useServer } from './support.js';

describe('MariaDB', () => {
  const server = useServer(startMariaDb);
  storeSuite(() => new MySqlStore({ url: server.url }));
});

describe('PostgreSQL', () => {
  const server = useServer(startPostgres);
  storeSuite(() => new PostgresStore({ url: server.url }));
});

describe('PostgreSQL behind PgBouncer, with every transaction serializable', () => {
  const server = useServer(() => startPgBouncer(['default_transaction_isolation=serializable']));
  testStoreContract({ it, store: () => new PostgresStore({ url: server.url }) });
});
