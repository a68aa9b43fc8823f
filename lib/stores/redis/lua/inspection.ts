import { queueScript } from './queue.js';
import { RESERVED_MARK } from './reservations.js';

/** Needs `QUEUES`. Gives `describe`. */
const DESCRIBE = /* lua */ `${RESERVED_MARK}
local function describe(queue)
  local tickets = ticketsOf(queue)
  for position, ticket in ipairs(tickets) do
    local reservedUntil = isReserved(ticket) and ticket.expires or 0
    tickets[position] = { ticket.id, ticket.limit, ticket.token, math.floor(ticket.since), ticket.state, reservedUntil }
  end
  return tickets
end
`;

export const INSPECT = queueScript(DESCRIBE, 'return describe(load(ARGV[4]))');

/** Returns the next cursor, and those keys of one page that have the prefix, with their tickets. */
export const LIST = queueScript(
  DESCRIBE,
  /* lua */ `
local cursor, prefix = ARGV[4], ARGV[5]
local page = redis.call('HSCAN', hash, cursor, 'COUNT', 250)
local entries, found = page[2], {}
for index = 1, #entries, 2 do
  local key = entries[index]
  if key ~= '' and string.byte(key) ~= 255 and string.sub(key, 1, #prefix) == prefix then
    local tickets = describe(load(key, entries[index + 1]))
    if tickets[1] then found[#found + 1] = { key, tickets } end
  end
end
return { page[1], found }
`,
);

export const REVOKE = queueScript(/* lua */ `
local queue = load(ARGV[4])
local tickets = ticketsOf(queue)
for _, ticket in ipairs(tickets) do
  if ticket.state ~= WAITING then ticket.state, changed[ticket] = REVOKED, true end
end
arrange(queue, tickets)
save()
return queue.holders
`);
