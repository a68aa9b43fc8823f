import type { Counters, SqlKind } from '../suite.js';

/** Runs a statement with `?` for each value, prepared if it has any. */
export type Query = (text: string, values?: readonly (string | number)[]) => Promise<SqlRow[]>;

interface SqlRow {
  readonly slot?: number;
  readonly value: unknown;
}

export interface Pool {
  readonly query: Query;
  readonly withConnection: (use: (query: Query) => Promise<unknown>) => Promise<void>;
  readonly close: () => Promise<void>;
}

export function sqlCounters(query: Query, locking = ''): Omit<Counters, 'total' | 'close'> {
  const select = `SELECT value FROM counters WHERE slot = ? ${locking}`;
  return {
    read: async (slot) => Number((await query(select, [slot]))[0]!.value),
    write: (slot, value) => query('UPDATE counters SET value = ? WHERE slot = ?', [value, slot]),
    async readAll(slots) {
      // Rows that are locked in one order cause no deadlock.
      const rows = await query(
        `SELECT slot, value FROM counters ${among(slots)} ORDER BY slot ${locking}`,
        slots,
      );
      const values = new Map(rows.map(({ slot, value }) => [slot, Number(value)]));
      return slots.map((slot) => values.get(slot)!);
    },
    writeAll(slots, values) {
      // PostgreSQL would take a bare parameter for text.
      const cases = 'WHEN ? THEN ? + 0 '.repeat(slots.length);
      const pairs = slots.flatMap((slot, at) => [slot, values[at]!]);
      return query(`UPDATE counters SET value = CASE slot ${cases}END ${among(slots)}`, [
        ...pairs,
        ...slots,
      ]);
    },
  };
}

function among(slots: readonly number[]): string {
  return `WHERE slot IN (${slots.map(() => '?').join(', ')})`;
}

export function openPool(kind: SqlKind, url: string, size: number): Promise<Pool> {
  return kind === 'postgres' ? postgresPool(url, size) : mysqlPool(url, size);
}

async function postgresPool(url: string, max: number): Promise<Pool> {
  const { default: pg } = await import('pg');
  const pool = new pg.Pool({ connectionString: url, max });
  const statements = new Map<string, { name: string; text: string }>();
  const prepared = (text: string): { name: string; text: string } => {
    if (!statements.has(text)) {
      let count = 0;
      const numbered = text.replaceAll('?', () => `$${++count}`);
      statements.set(text, { name: `s${statements.size}`, text: numbered });
    }
    return statements.get(text)!;
  };
  const on =
    (client: Pick<typeof pool, 'query'>): Query =>
    async (text, values) =>
      (await client.query(values ? { ...prepared(text), values: [...values] } : { text })).rows;
  return {
    query: on(pool),
    async withConnection(use) {
      const client = await pool.connect();
      await use(on(client));
      client.release();
    },
    close: () => pool.end(),
  };
}

async function mysqlPool(uri: string, connectionLimit: number): Promise<Pool> {
  const { createPool } = await import('mysql2/promise');
  const pool = createPool({ uri, connectionLimit, trace: false });
  const on =
    (client: Pick<typeof pool, 'query' | 'execute'>): Query =>
    async (text, values) =>
      (await (values ? client.execute(text, [...values]) : client.query(text)))[0] as SqlRow[];
  return {
    query: on(pool),
    async withConnection(use) {
      const connection = await pool.getConnection();
      await use(on(connection));
      connection.release();
    },
    close: () => pool.end(),
  };
}
