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

// The databases share no JSON functions, so a patch edits the text. This one removes the holder a_1,
// grants b_1, and adds c_1. Each ticket is [id, limit, state, token, since, expires, batch], and NOW
// is the database's clock. The row's stamp stays, so the new times cannot be offsets from it.
//
//   before  {"floor":0,"issued":2,"tickets":[
//             ["a_1",1,"granted",1,0,9000,1],
//             ["b_1",1,"waiting",2,0,9000,1]]}
//   after   {"floor":0,"issued":TOKEN - STAMP,"tickets":[
//             ["b_1",1,"granted",STAMP + 2,NOW,STAMP_IN_MS + 9000,1],
//             ["c_1",1,"waiting",TOKEN,NOW,NOW + 9000,1]]}

/** The texts that stand before the row's two numbers and its tickets. */
const LABELS = { floor: '{"floor":', issued: ',"issued":', tickets: ',"tickets":' };

function placeOf(label: string): string {
  return `position('${label}' IN queue)`;
}

/** The number in the row's text that begins at `start` and ends before `next`. */
function numberAt(start: string, next: string): string {
  return `CAST(substring(queue FROM ${start} FOR ${placeOf(next)} - (${start})) AS DECIMAL(20))`;
}

const FLOOR = numberAt(`${LABELS.floor.length + 1}`, LABELS.issued);
const ISSUED = numberAt(`${placeOf(LABELS.issued)} + ${LABELS.issued.length}`, LABELS.tickets);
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
  /** The ticket's JSON and a comma, with the numbers that only the database knows filled in. */
  const ticketText = (ticket: SavedTicket, tokenSql?: string): string => {
    const [id, limit, state, token, since, expires, batch] = ticket;
    const start = bind(`${JSON.stringify([id, limit, state]).slice(0, -1)},`);
    const numbers = [tokenSql ?? bind(token), moment(since), moment(expires)];
    return `concat(${start}, ${numbers.join(`, ',', `)}, ${bind(`,${batch}],`)})`;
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
    const issued = `concat('${LABELS.issued}', ${last} - ${TOKEN_BASE} + ${added.length})`;
    text = `replace(${text}, ']}', concat(${tickets.join()}, ']}'))`;
    const floor = `left(queue, ${placeOf(LABELS.issued)} - 1)`;
    text = `concat(${floor}, ${issued}, substring(${text} FROM ${placeOf(LABELS.tickets)}))`;
  }
  // The last comma goes again.
  return `replace(${text}, ',]}', ']}')`;
}
