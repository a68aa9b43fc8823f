import { type Script, script } from './script.js';
import { OPENING } from './state.js';

/**
 * A ticket is its limit, token, expiry, start and state, and then its id up to a zero byte. Gives
 * the constants for those.
 */
export const TICKETS = /* lua */ `
local HEAD, TICKET, HEAD_SIZE = '<Hdddb', '<Hdddbs', 27
local WAITING, GRANTED, REVOKED, PAUSED, REMOVED, GONE, BUSY, FAR_BACK = -1, -2, -3, -4, -5, -6, -7, -8
local SHARED, EXCLUSIVE = 0, 1
-- The kind of ticket is kept as the fraction of its start.
local LEASED, RESERVED = 0.25, 0.5
`;

/** Needs `STATE`. Gives `notify`, which tells a ticket's owner alone of its token or state. */
export const NOTIFY = /* lua */ `
local function notify(id, answer)
  local channel = string.match(hash, '^(.*)locks') .. string.match(id, '^(.*)_')
  -- A notice is only a short cut, so it may fail.
  redis.pcall('PUBLISH', channel, string.format('%s %.0f %s', id, answer, epoch))
end
`;

/**
 * Loads, changes and saves queues. A short queue is its tickets, packed end to end in the key's
 * field. A long one is spread over many fields, its parts, so that a request reads and writes only
 * a few tickets. The key's field then holds a summary, in the form of one ticket that expires with
 * the last real one. Its id carries the queue's totals and its line.
 *
 * The line has one letter for each ticket, in order, which names the ticket's part. In memory a
 * short queue has the same shape, with one part.
 *
 * Needs `TICKETS` and `NOTIFY`. Gives `load` and `save`; `find`, `ticketsOf` and `limitOf` to read a
 * queue; `place`, `prolong`, `remove`, `arrange` and `grant` to change one; and `changed`.
 */
export const QUEUES = /* lua */ `
local SPREAD_ABOVE, GATHER_AT = 64, 32
local WHOLE, FIRST_LETTER, LETTERS = '!', 35, 90
local SUMMARY = '^#(%d+),(%d+),(%d+),(%d+)_(.*)$'
local UNLIMITED = 2 ^ 31

-- The queues that were loaded, by key, and the tickets whose owners have to be told of a change.
local queues, changed = {}, {}

local function unpackTickets(packed)
  local tickets, offset = {}, 1
  while packed and offset <= #packed do
    local limit, token, expires, since, state, id, after = struct.unpack(TICKET, packed, offset)
    tickets[#tickets + 1] = { limit = limit, token = token, expires = expires, since = since, state = state, id = id }
    offset = after
  end
  return tickets
end

local function letterOf(queue, id)
  if not queue.spread then return WHOLE end
  return string.char(FIRST_LETTER + tonumber(string.sub(redis.sha1hex(id), 1, 4), 16) % LETTERS)
end

-- No lock key starts with the byte 255, as that is not UTF-8.
local function partOf(queue, letter)
  queue.parts[letter] = queue.parts[letter] or unpackTickets(redis.call('HMGET', hash, '\\255' .. letter .. queue.key)[1])
  return queue.parts[letter]
end

local function ticketsOf(queue)
  local tickets, taken = {}, {}
  for letter in string.gmatch(queue.line, '.') do
    taken[letter] = (taken[letter] or 0) + 1
    tickets[#tickets + 1] = partOf(queue, letter)[taken[letter]]
  end
  return tickets
end

local function limitOf(ticket)
  return ticket.limit == SHARED and UNLIMITED or ticket.limit
end

local function countHolder(queue, ticket)
  local limit = limitOf(ticket)
  if limit < queue.smallest then queue.smallest, queue.atSmallest = limit, 0 end
  if limit == queue.smallest then queue.atSmallest = queue.atSmallest + 1 end
  queue.holders = queue.holders + 1
end

-- Puts a ticket at the back of its part, and returns the part's letter.
local function place(queue, ticket)
  local letter = letterOf(queue, ticket.id)
  table.insert(partOf(queue, letter), ticket)
  queue.edited[letter] = true
  queue.firstExpiry, queue.lastExpiry = math.min(queue.firstExpiry, ticket.expires), math.max(queue.lastExpiry, ticket.expires)
  return letter
end

-- Builds the queue afresh from those of the tickets that have not expired.
local function arrange(queue, tickets)
  local live, wasSpread = {}, queue.spread
  for _, ticket in ipairs(tickets) do
    if ticket.expires > now then live[#live + 1] = ticket end
  end
  queue.spread = #live > (wasSpread and GATHER_AT or SPREAD_ABOVE)
  queue.parts = { [WHOLE] = {} }
  for code = FIRST_LETTER, (queue.spread or wasSpread) and FIRST_LETTER + LETTERS - 1 or 0 do
    queue.parts[string.char(code)], queue.edited[string.char(code)] = {}, true
  end
  queue.holders, queue.smallest, queue.atSmallest, queue.firstExpiry, queue.lastExpiry = 0, UNLIMITED, 0, math.huge, 0
  local letters = {}
  for position, ticket in ipairs(live) do
    letters[position] = place(queue, ticket)
    if ticket.state ~= WAITING then countHolder(queue, ticket) end
  end
  queue.line = table.concat(letters)
end

-- Holders are always at the front, so only the first waiter has to be looked at.
local function grant(queue)
  while now >= pausedUntil and queue.holders < math.min(#queue.line, queue.smallest) do
    local letter = string.sub(queue.line, queue.holders + 1, queue.holders + 1)
    local part, index = partOf(queue, letter), 1
    while part[index] and part[index].state ~= WAITING do index = index + 1 end
    local ticket = part[index]
    if not ticket or queue.holders >= limitOf(ticket) then return end
    ticket.state, ticket.since, changed[ticket], queue.edited[letter] = GRANTED, now + ticket.since % 1, true, true
    countHolder(queue, ticket)
  end
end

-- Takes the key's field too, if that has been read.
local function load(key, packed)
  if queues[key] then return queues[key] end
  local queue = {
    key = key, spread = false, line = '', parts = {}, edited = {},
    holders = 0, smallest = 0, atSmallest = 0, firstExpiry = 0, lastExpiry = 0,
  }
  queues[key] = queue
  local tickets = unpackTickets(packed or redis.call('HMGET', hash, key)[1])
  local first = tickets[1]
  local holders, smallest, atSmallest, firstExpiry, line = string.match(first and first.id or '', SUMMARY)
  if not line then
    arrange(queue, tickets)
  else
    queue.spread, queue.line, queue.firstExpiry, queue.lastExpiry = true, line, tonumber(firstExpiry), first.expires
    queue.holders, queue.smallest, queue.atSmallest = tonumber(holders), tonumber(smallest), tonumber(atSmallest)
    if now >= queue.firstExpiry then arrange(queue, ticketsOf(queue)) end
  end
  grant(queue)
  return queue
end

-- Returns the ticket, which may then be changed, its position in the queue, and that in its part.
local function find(queue, id)
  local letter, position = letterOf(queue, id), 0
  for index, ticket in ipairs(partOf(queue, letter)) do
    position = string.find(queue.line, letter, position + 1, true)
    if ticket.id == id then
      queue.edited[letter] = true
      return ticket, position, index
    end
  end
end

local function prolong(queue, ticket, expires)
  ticket.expires, queue.lastExpiry = math.max(ticket.expires, expires), math.max(queue.lastExpiry, expires)
end

local function remove(queue, ticket, position, index)
  table.remove(partOf(queue, letterOf(queue, ticket.id)), index)
  queue.line = string.sub(queue.line, 1, position - 1) .. string.sub(queue.line, position + 1)
  if ticket.state ~= WAITING then
    queue.holders = queue.holders - 1
    if limitOf(ticket) == queue.smallest then queue.atSmallest = queue.atSmallest - 1 end
    if queue.holders == 0 then
      queue.smallest = UNLIMITED
    elseif queue.atSmallest == 0 then
      arrange(queue, ticketsOf(queue))
    end
  end
  grant(queue)
end

-- Writes the state and the queues, and tells the owners of the tickets that changed.
local function save()
  local entries = { '', packState() }
  local function put(field, tickets)
    if not tickets or not tickets[1] then return redis.call('HDEL', hash, field) end
    local packed = {}
    for index, ticket in ipairs(tickets) do
      packed[index] = struct.pack(TICKET, ticket.limit, ticket.token, ticket.expires, ticket.since, ticket.state, ticket.id)
    end
    -- A call takes only some thousands of arguments.
    if #entries >= 2000 then store(entries) entries = {} end
    table.insert(entries, field)
    table.insert(entries, table.concat(packed))
  end

  for key, queue in pairs(queues) do
    if queue.spread ~= (#queue.line > (queue.spread and GATHER_AT or SPREAD_ABOVE)) then
      arrange(queue, ticketsOf(queue))
    end
    for letter in pairs(queue.edited) do
      if letter ~= WHOLE then put('\\255' .. letter .. key, queue.parts[letter]) end
    end
    put(key, not queue.spread and queue.parts[WHOLE] or { {
      limit = EXCLUSIVE, token = lastToken, expires = queue.lastExpiry, since = now, state = GRANTED,
      id = string.format('#%d,%.0f,%d,%.0f_', queue.holders, queue.smallest, queue.atSmallest, queue.firstExpiry) .. queue.line,
    } })
  end
  store(entries)

  for ticket in pairs(changed) do notify(ticket.id, ticket.state == GRANTED and ticket.token or ticket.state) end
end
`;

/** A script that has `QUEUES`, and all that this needs. */
export function queueScript(...parts: string[]): Script {
  return script(TICKETS, OPENING, NOTIFY, QUEUES, ...parts);
}
