import type { Duplex } from 'node:stream';
import type mysql from 'mysql2';
import { untraced } from '../../../base/untraced.js';

/** A server may let no insert read its own table or have no room, and a proxy may lack support. */
const NOT_PREPARED = [
  'ER_UPDATE_TABLE_USED',
  'ER_MAX_PREPARED_STMT_COUNT_REACHED',
  'ER_UNSUPPORTED_PS',
];
/** The classes of SQL states for a broken connection and for a statement that was cut short. */
const INTERRUPTED = /^(08|70)/;

/** One connection to MySQL or MariaDB, and the ways to send it a statement. */
export class MySqlClient {
  private readonly connection: mysql.Connection & { stream: Duplex };
  private readonly unprepared = new Set<string>();

  constructor(driver: typeof mysql, login: mysql.ConnectionOptions, onEnd: () => void) {
    this.connection = untraced(() =>
      driver.createConnection({
        ...login,
        multipleStatements: true,
        rowsAsArray: true,
        flags: ['-LOCAL_FILES'],
        connectTimeout: 0,
        trace: false,
      }),
    ) as mysql.Connection & { stream: Duplex };
    this.connection.on('error', onEnd).on('end', onEnd);
  }

  /** Resolves to `undefined` if the server will not prepare the statement. */
  runPrepared(
    statement: string,
    values: (Buffer | string | number)[],
  ): Promise<mysql.ResultSetHeader | undefined> {
    return request((resolve, reject) => {
      if (this.unprepared.has(statement)) return resolve(undefined);
      this.connection.execute<mysql.ResultSetHeader>(statement, values, (error, result) => {
        if (error && !NOT_PREPARED.includes(error.code)) return reject(error);
        if (error) this.unprepared.add(statement);
        resolve(result);
      });
    });
  }

  /** A query's one value, unless the server refuses it. Clusters refuse named locks, each with its own code. */
  async ifOffered(query: string): Promise<unknown> {
    try {
      return (await this.run<[[[unknown]]]>(query))[0][0][0];
    } catch (error) {
      const { sqlState } = error as mysql.QueryError;
      if (!sqlState || INTERRUPTED.test(sqlState)) throw error;
      return undefined;
    }
  }

  /** Sends the statements together, and resolves to a result for each. */
  run<Results extends unknown[]>(...statements: string[]): Promise<Results> {
    return request((resolve, reject) => {
      this.connection.query(statements.join(';'), (error, result) => {
        if (error) reject(error);
        else resolve((statements.length > 1 ? result : [result]) as Results);
      });
    });
  }

  close(): void {
    // The goodbye keeps the server from logging an aborted connection.
    this.connection.end(() => {});
    this.connection.stream.destroy();
  }
}

function request<T>(send: ConstructorParameters<typeof Promise<T>>[0]): Promise<T> {
  return untraced(() => new Promise(send));
}
