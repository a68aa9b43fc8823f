import { QUEUES, TICKETS } from './queue.js';
import { script } from './script.js';
import { OPENING } from './state.js';

// A reservation is a granted ticket with a far expiry.

/** Needs `QUEUES`, and the key and the id as arguments. Gives `queue` and perhaps `ticket`. */
const FIND = /* lua */ `
local queue = load(ARGV[4])
local ticket = find(queue, ARGV[5])
`;

/** Returns the token, the end and the time, or else a state and, for a pause, its rest and reason. */
export const EXTEND = script(
  TICKETS,
  OPENING,
  QUEUES,
  FIND,
  /* lua */ `
if not ticket or ticket.state == WAITING then return { GONE } end
if ticket.state == REVOKED then return { REVOKED } end
-- A replica may have missed its release, and the grant to a holder who is still at work.
if now < pausedUntil then return { PAUSED, pausedUntil - now, pauseReason } end
prolong(queue, ticket, math.max(math.ceil(ticket.expires) + 1, now + ARGV[6]))
ticket.since = math.floor(ticket.since) + RESERVED
save()
return { ticket.token, ticket.expires, now }
`,
);

export const SHORTEN = script(
  TICKETS,
  OPENING,
  QUEUES,
  FIND,
  /* lua */ `
local from, to = tonumber(ARGV[6]), tonumber(ARGV[7])
if not ticket or ticket.since % 1 ~= RESERVED or ticket.expires ~= from then return 0 end
ticket.expires = math.min(from, to)
arrange(queue, ticketsOf(queue))
grant(queue)
save()
return 1
`,
);
