// Where `pg` and `mysql2` show their statements and answers. Neither is loaded here.
import type { EventEmitter } from 'node:events';
import type { Connection } from 'mysql2';
import type { ClientConfig, Client as PgClient } from 'pg';
import { ownerOf } from '../core/transactions/recognise.js';
import { wrap } from '../core/transactions/wrap.js';
import { trails } from '../core/transactions/watch/trail.js';
import { WatchedConnection } from '../core/transactions/watch/watched-connection.js';

type Callback = (error: unknown, ...results: unknown[]) => unknown;

interface PgQuery {
  readonly text?: unknown;
  readonly callback?: unknown;
  readonly submit?: unknown;
  handleError?(error: unknown, connection: unknown): void;
}

type MysqlConnection = Connection & { readonly stream?: EventEmitter };

interface MysqlCommand extends EventEmitter {
  readonly sql?: unknown;
  /** In place of `sql`, for a statement that was prepared earlier. */
  readonly statement?: { readonly query?: unknown };
  onResult?: Callback;
}

const IN_TRANSACTION = 1;
/** InnoDB has rolled the whole transaction back. No status comes with an error. */
const DEADLOCK = 1213;

const connections = new WeakMap<object, WatchedConnection>();

/** Watches the clients of one copy of `pg`, given the prototype of its `Client`. */
export function watchPg(prototype: object): void {
  prepare();
  wrap(prototype, 'query', (send, args, receiver) => {
    const client = receiver as PgClient;
    const query = args[0] as PgQuery | string | undefined;
    const text = typeof query === 'string' ? query : query?.text;
    const watched = connections.get(client) ?? listenToPg(client);
    const delay = watched?.sending(typeof text === 'string' ? text : '');
    if (!delay) return send(...args);

    // The result of each of the three forms of `query`, for a statement that goes later or never.
    const sent = delay.then(() => send(...args));
    const { submit, callback } = query as PgQuery;
    if (submit) {
      sent.catch((error: unknown) => (query as PgQuery).handleError?.(error, client.connection));
      return query;
    }
    const onResult = [callback, ...args].findLast((arg) => typeof arg === 'function');
    return onResult ? void sent.catch(onResult as Callback) : sent;
  });
}

function listenToPg(client: PgClient): WatchedConnection | undefined {
  // It emits the server's messages. `getTransactionStatus()` tells less, and only in later versions.
  const messages = client?.connection;
  // A test's mock has none.
  if (typeof messages?.prependListener !== 'function') return undefined;
  const watched = new WatchedConnection(nameOf(client), () => client.query('ROLLBACK'), false);
  connections.set(client, watched);
  // The answer to a `COMMIT` after a failed statement is `ROLLBACK`.
  let committed = false;
  messages.prependListener('commandComplete', ({ text }: { text: string }) => {
    committed ||= text === 'COMMIT' || text === 'PREPARE TRANSACTION';
  });
  messages.prependListener('errorMessage', () => watched.answered(true));
  messages.prependListener('readyForQuery', ({ status }: { status: string }) => {
    if (status === 'I') watched.ended(committed);
    else watched.opened();
    committed = false;
    watched.answered();
  });
  messages.prependListener('end', () => watched.ended(false));
  return watched;
}

/** The same for `mysql2` and its `Connection`. `query`, `execute` and prepared statements all add a command. */
export function watchMysql2(connection: object): void {
  prepare();
  // In some versions, a pool's connections share only a base class with it.
  const prototype = ownerOf(connection, 'addCommand');
  wrap(prototype, 'addCommand', (add, args, receiver) => {
    const command = args[0] as MysqlCommand | undefined;
    const text = command?.sql ?? command?.statement?.query;
    if (!command || typeof text !== 'string') return add(...args);
    const watched = connections.get(receiver) ?? listenToMysql2(receiver as MysqlConnection);
    const delay = watched.sending(text);
    const send = (): unknown => add(withAnswerTo(watched, command, text));
    if (!delay) return send();
    const fail = (error: unknown): unknown => command.onResult?.(error) ?? command.emit('end');
    // A command has a `then` that only throws.
    delay.then(() => void send()).catch(fail);
    return command;
  });
  // Both roll back, and neither says so.
  for (const method of ['changeUser', 'reset'].filter((name) => name in prototype)) {
    wrap(prototype, method, (call, args, receiver) => {
      connections.get(receiver)?.ended(false);
      return call(...args);
    });
  }
}

function listenToMysql2(connection: MysqlConnection): WatchedConnection {
  const rollBack = (): Promise<unknown> =>
    new Promise((resolve) => connection.query('ROLLBACK', resolve));
  const watched = new WatchedConnection(nameOf(connection.config), rollBack, true);
  connections.set(connection, watched);
  connection.stream?.once('close', () => watched.ended(false));
  return watched;
}

function withAnswerTo(
  watched: WatchedConnection,
  command: MysqlCommand,
  text: string,
): MysqlCommand {
  const hear = (error: unknown, result: unknown): void => {
    const header = (Array.isArray(result) ? result.at(-1) : result) as Record<string, unknown>;
    const status = header?.['warningStatus'] === undefined ? undefined : header['serverStatus'];
    if ((error as { errno?: number } | null)?.errno === DEADLOCK) watched.ended(false);
    else if (typeof status === 'number' && status & IN_TRANSACTION) watched.opened();
    // Many statements commit without saying so.
    else if (typeof status === 'number' && watched.transaction) {
      watched.ended(!/\brollback\b/i.test(text));
    }
    watched.answered();
  };
  const { onResult } = command;
  if (!onResult) return command.on('result', (result) => hear(null, result));
  command.onResult = function (this: unknown, ...answer) {
    hear(answer[0], answer[1]);
    return onResult.apply(this, answer);
  };
  return command;
}

function nameOf({
  host,
  port,
  database,
}: Pick<ClientConfig, 'host' | 'port' | 'database'> = {}): string {
  return `${host}:${port}/${database}`;
}

/** On Node 20, what `enterWith` leaves would reach other callers until a storage is first used. */
function prepare(): void {
  trails.run({ transaction: undefined, handles: [] }, () => {});
}
