import { isOffset, type SavedTicket, startOfTicket } from './queue-format.js';
import { bytesOf } from './rows.js';

/**
 * An edit that the database makes to a row's text as it then is. Unlike a compare-and-swap, it
 * holds whatever has happened to the other tickets, so it loses no race against their owners.
 */
export interface Patch {
  readonly name: string;
  readonly version: number;
  /** The patch is made only if all of these are still there, unchanged. */
  readonly required: readonly Replacement[];
  /** Each of these is replaced if it is still there, unchanged. */
  readonly optional: readonly Replacement[];
  /** New tickets for the back. The database gives them their tokens. */
  readonly added: readonly SavedTicket[];
  /** Those tokens have to be above this. */
  readonly lowestToken: number;
  /** The ids of other instances' tickets that this grants or revokes. */
  readonly wake: readonly string[];
}

/** A ticket as it is stored, and what takes its place, if anything. */
export type Replacement = readonly [from: SavedTicket, to: SavedTicket | undefined];

/** Each replacement nests the expression a level deeper, and the servers' stacks are small. */
export const MOST_PER_PATCH = 64;

/** Puts a value in a statement, as a parameter or in hex. */
export type Bind = (value: string | number | Buffer) => string;

/** The time at which the statement began, as SQL. */
export interface StatementTime {
  readonly microseconds: string;
  readonly milliseconds: string;
}

const ISSUED_AT = `position(',"issued":' IN queue)`;
const TICKETS_AT = `position(',"tickets":' IN queue)`;
const FLOOR = `CAST(substring(queue FROM 10 FOR ${ISSUED_AT} - 10) AS DECIMAL(20))`;
const ISSUED = `CAST(substring(queue FROM ${ISSUED_AT} + 10 FOR ${TICKETS_AT} - ${ISSUED_AT} - 10) AS DECIMAL(20))`;
const TOKEN_BASE = `greatest(stamp, ${FLOOR})`;

/** The `SET` and `WHERE` of one statement that makes all the patches. Both databases read it alike. */
export function patchSql(patches: readonly Patch[], bind: Bind, time: StatementTime): string {
  const names = patches.map(({ name }) => bind(bytesOf(name)));
  const each = (expression: (patch: Patch) => string): string => {
    const cases = patches.map((patch, at) => `WHEN ${names[at]} THEN ${expression(patch)}`);
    return `CASE name ${cases.join(' ')} END`;
  };
  return `SET queue = ${each((patch) => newText(patch, bind, time))},
      version = ${each(({ version }) => bind(version))}
    WHERE name IN (${names.join()}) AND ${each((patch) => condition(patch, bind))}`;
}

function condition({ required, added }: Patch, bind: Bind): string {
  const place = (text: string): string => `position(${bind(text)} IN queue)`;
  const replaced = new Set(required.map(([[id]]) => id));
  return [
    `queue LIKE '{"floor":%,"issued":%,"tickets":[%]}'`,
    ...required.map(([from]) => `${place(JSON.stringify(from))} > 0`),
    ...added.filter(([id]) => !replaced.has(id)).map(([id]) => `${place(startOfTicket(id))} = 0`),
  ].join(' AND ');
}

function newText(patch: Patch, bind: Bind, time: StatementTime): string {
  const { required, optional, added, lowestToken } = patch;
  const moment = (value: number): string =>
    isOffset(value) ? `${time.milliseconds} + ${bind(value)}` : bind(value);
  const ticketText = (ticket: SavedTicket, token = bind(ticket[3])): string => {
    const start = bind(`${JSON.stringify(ticket.slice(0, 3)).slice(0, -1)},`);
    const end = bind(`,${JSON.stringify(ticket[6])}],`);
    return `concat(${start}, ${token}, ',', ${moment(ticket[4])}, ',', ${moment(ticket[5])}, ${end})`;
  };

  // With a comma after every ticket, the last one is no special case.
  let text = `replace(queue, ']]}', '],]}')`;
  for (const [from, to] of [...required, ...optional]) {
    text = `replace(${text}, ${bind(`${JSON.stringify(from)},`)}, ${to ? ticketText(to) : `''`})`;
  }
  if (added.length > 0) {
    // The clock counts too, as the row may be a replica's old copy that lacks later tokens.
    const last = `greatest(${TOKEN_BASE} + ${ISSUED}, ${time.microseconds}, ${bind(lowestToken)})`;
    const tickets = added.map((ticket, at) => ticketText(ticket, `${last} + ${at + 1}`));
    const issued = `concat(',"issued":', ${last} - ${TOKEN_BASE} + ${added.length})`;
    text = `replace(${text}, ']}', concat(${tickets.join()}, ']}'))`;
    text = `concat(left(queue, ${ISSUED_AT} - 1), ${issued}, substring(${text} FROM ${TICKETS_AT}))`;
  }
  return `replace(${text}, ',]}', ']}')`;
}
