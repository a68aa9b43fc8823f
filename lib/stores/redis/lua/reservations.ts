import { queueScript } from './queue.js';

/** Needs `TICKETS`. Gives `isReserved` and `markReserved`, which hide where the mark is kept. */
export const RESERVED_MARK = /* lua */ `
local function isReserved(ticket)
  return ticket.since % 1 == RESERVED
end

local function markReserved(ticket)
  ticket.since = math.floor(ticket.since) + RESERVED
end
`;

/**
 * Moves the ends of reservations, which are granted tickets with a far expiry. It takes a key, an id
 * and two more values for each: a duration and nothing to extend it, or two ends to shorten it.
 */
export const MOVE_ENDS = queueScript(
  RESERVED_MARK,
  /* lua */ `
-- Returns the token, the end and the time, or else a state and, for a pause, its rest and reason.
local function extend(queue, ticket, duration)
  if not ticket or ticket.state == WAITING then return { GONE } end
  if ticket.state == REVOKED then return { REVOKED } end
  -- A replica may have missed its release, and the grant to a holder who is still at work.
  if now < pausedUntil then return { PAUSED, pausedUntil - now, pauseReason } end
  prolong(queue, ticket, math.max(math.ceil(ticket.expires) + 1, now + duration))
  markReserved(ticket)
  return { ticket.token, ticket.expires, now }
end

local function shorten(queue, ticket, from, to)
  if not ticket or not isReserved(ticket) or ticket.expires ~= from then return { 0 } end
  ticket.expires = math.min(from, to)
  arrange(queue, ticketsOf(queue))
  grant(queue)
  return { 1 }
end

local answers = {}
for index = 4, #ARGV, 4 do
  local queue = load(ARGV[index])
  local ticket = find(queue, ARGV[index + 1])
  local time, to = tonumber(ARGV[index + 2]), tonumber(ARGV[index + 3])
  answers[#answers + 1] = to and shorten(queue, ticket, time, to) or extend(queue, ticket, time)
end
save()
return answers
`,
);
