import { isOffset, type SavedTicket, startOfTicket } from './queue-format.js';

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

/** How a database says what a patch needs, in SQL. */
export interface PatchTerms {
  /** The time at which the statement began. */
  readonly microseconds: string;
  readonly milliseconds: string;
  /** Of these values, one for each patch, the one for the row at hand. */
  readonly pick: (values: readonly string[] | readonly number[]) => string;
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

/**
 * The `SET` and the condition of one statement that makes all the patches. Both databases read it
 * alike. Its text depends on little but their size, so that it can be prepared: every patch has as
 * many slots as the largest, and fills those that it does not need with an empty text.
 */
export function patchSql(patches: readonly Patch[], terms: PatchTerms): string {
  const { pick, microseconds, milliseconds } = terms;
  const offsets = new Set([0]);
  const texts = patches.map((patch) => textsOf(patch, offsets));
  const largest = Math.max(
    2,
    ...texts.map(({ from, added }) => Math.max(from.length, added.length)),
  );
  const slots = (part: keyof Texts): string[] =>
    Array.from({ length: 2 ** Math.ceil(Math.log2(largest)) }, (_, at) =>
      pick(texts.map((one) => one[part][at] ?? '')),
    );

  // With a comma after every ticket, the last one is no special case.
  let text = `replace(queue, ']]}', '],]}')`;
  const to = slots('to');
  for (const [at, from] of slots('from').entries()) text = `replace(${text}, ${from}, ${to[at]})`;
  const lowestToken = pick(patches.map((patch) => patch.lowestToken));
  // The clock counts too, as the row may be a replica's old copy that lacks later tokens.
  const last = `greatest(${TOKEN_BASE} + ${ISSUED}, ${microseconds}, ${lowestToken})`;
  const added = slots('added').map(
    (one, at) => `replace(${one}, '#', concat(${last} + ${at + 1}))`,
  );
  text = `replace(${text}, ']}', concat(${added.join()}, ']}'))`;
  for (const offset of offsets) {
    text = `replace(${text}, '<${offset}>', concat(${milliseconds} + ${offset}))`;
  }
  const floor = `left(queue, ${placeOf(LABELS.issued)} - 1)`;
  const issued = `${last} - ${TOKEN_BASE} + ${pick(patches.map((patch) => patch.added.length))}`;
  // The last comma goes again.
  const tickets = `replace(substring(${text} FROM ${placeOf(LABELS.tickets)}), ',]}', ']}')`;

  // An empty text is found at position 1, where no ticket is.
  const conditions = [
    `queue LIKE '{"floor":%,"issued":%,"tickets":[%]}'`,
    ...slots('present').map((ticket) => `position(${ticket} IN queue) > 0`),
    ...slots('absent').map((ticket) => `position(${ticket} IN queue) <= 1`),
  ];
  return `SET queue = concat(${floor}, '${LABELS.issued}', ${issued}, ${tickets}),
      version = ${pick(patches.map(({ version }) => version))}
    WHERE ${conditions.join(' AND ')}`;
}

type Texts = Record<'from' | 'to' | 'added' | 'present' | 'absent', string[]>;

/** Only the database knows a new token, `#`, and the time at an offset, as in `<9000>`. */
function textsOf({ required, optional, added }: Patch, offsets: Set<number>): Texts {
  const textOf = (ticket: SavedTicket, token: number | '#' = ticket[3]): string => {
    const [id, limit, state, , since, expires, batch] = ticket;
    for (const time of [since, expires].filter(isOffset)) offsets.add(time);
    const times = [since, expires].map((time) => (isOffset(time) ? `<${time}>` : time));
    return `${JSON.stringify([id, limit, state]).slice(0, -1)},${token},${times.join()},${batch}],`;
  };
  const replacements = [...required, ...optional];
  const replaced = new Set(required.map(([[id]]) => id));
  return {
    from: replacements.map(([from]) => `${JSON.stringify(from)},`),
    to: replacements.map(([, to]) => (to ? textOf(to) : '')),
    added: added.map((ticket) => textOf(ticket, '#')),
    present: required.map(([from]) => JSON.stringify(from)),
    absent: added.filter(([id]) => !replaced.has(id)).map(([id]) => startOfTicket(id)),
  };
}
