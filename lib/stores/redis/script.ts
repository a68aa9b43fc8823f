import { createHash } from 'node:crypto';

/**
 * Everything that runs inside Redis. KEYS[1] is one hash with no expiry, so `volatile-*` eviction
 * spares it. Each field is a lock key, and its value is that key's tickets, packed end to end. No
 * lock key is empty, so the empty field holds the hash's own state.
 *
 * ARGV is the command, the epoch that the caller knows, and the command's own arguments.
 */
export const SCRIPT = /* lua */ `
local hash, command, knownEpoch = KEYS[1], ARGV[1], ARGV[2]
local pack, unpackFrom = struct.pack, struct.unpack

-- A ticket: its limit, token, expiry, start and state, and then its id up to a zero byte.
local HEAD, TICKET, HEAD_SIZE = '<Hdddb', '<Hdddbs', 27
local SHARED, RENEW, REMOVE = 0, -1, -2
local WAITING, GRANTED, REVOKED, PAUSED, REMOVED, GONE = -1, -2, -3, -4, -5, -6

-- The fields to read: the state, then the keys that the command is about.
local fields, ids, actions = { '', command ~= 'greet' and command ~= 'scan' and ARGV[3] or nil }
if command == 'send' then fields, ids, actions = unpack(cjson.decode(ARGV[3])) end
local stored = redis.call('HMGET', hash, unpack(fields))

-- The state. An epoch lasts for as long as no ticket can have been lost.
local STATE = '<ssdddddd'
local epoch, server, term, epochStart, lastToken, pausedUntil, horizon, fence = '', false, 0, 0, 0, 0, 0, 0
if stored[1] then
  epoch, server, term, epochStart, lastToken, pausedUntil, horizon, fence = unpackFrom(STATE, stored[1])
end
if command ~= 'greet' and (not server or epoch ~= knownEpoch) then return redis.error_reply('NEWEPOCH greet again') end

local time = redis.call('TIME')
local micros = time[1] * 1e6 + time[2]
local now = math.floor(micros / 1000)

-- Tickets whose owners have to be told of their new state.
local changed = {}

local function applyGrantRule(queue)
  if now < pausedUntil then return end
  local smallest = math.huge
  for position, ticket in ipairs(queue) do
    if ticket.limit ~= SHARED and ticket.limit < smallest then smallest = ticket.limit end
    if position > smallest then return end
    if ticket.state == WAITING then ticket.state, ticket.since, changed[ticket] = GRANTED, now, true end
  end
end

-- The tickets of a packed queue that have not expired.
local function load(packed)
  local queue, offset = {}, 1
  while packed and offset <= #packed do
    local limit, token, expires, since, state, id, after = unpackFrom(TICKET, packed, offset)
    if expires > now then
      queue[#queue + 1] = { limit = limit, token = token, expires = expires, since = since, state = state, id = id }
    end
    offset = after
  end
  applyGrantRule(queue)
  return queue
end

-- A queue as it is stored, or false if it is empty.
local function dump(queue)
  local parts = {}
  for position, ticket in ipairs(queue) do
    parts[position] = pack(TICKET, ticket.limit, ticket.token, ticket.expires, ticket.since, ticket.state, ticket.id)
  end
  return parts[1] ~= nil and table.concat(parts)
end

-- Writes queues, given by key and packed or not, and tells each changed ticket's owner alone.
local function save(queues, channelPrefix)
  local empty, filled, length = {}, { '', '' }, 2
  for key, queue in pairs(queues) do
    if type(queue) == 'table' then queue = dump(queue) end
    if queue then
      filled[length + 1], filled[length + 2], length = key, queue, length + 2
    else
      empty[#empty + 1] = key
    end
  end
  if empty[1] then redis.call('HDEL', hash, unpack(empty)) end
  if length > 2 or not empty[1] then
    filled[2] = pack(STATE, epoch, server, term, epochStart, lastToken, pausedUntil, horizon, fence)
    if type(redis.pcall('HSET', hash, unpack(filled))) == 'table' then
      -- A server that is out of memory lets a script finish once it has written, and deleting a
      -- field that no key can be counts as that. Otherwise no holder could renew.
      redis.call('HDEL', hash, '\\255')
      redis.call('HSET', hash, unpack(filled))
    end
  end
  for ticket in pairs(changed) do
    local answer = ticket.state == GRANTED and ticket.token or ticket.state
    local notice = string.format('%s %.0f %s', ticket.id, answer, epoch)
    -- A notice is only a short cut, so it may fail.
    redis.pcall('PUBLISH', channelPrefix .. string.match(ticket.id, '^(.*)_'), notice)
  end
end

-- An action is RENEW, REMOVE, or the limit of a ticket to queue. An answer is a token or a state.
-- A quorum also sends a token for each request, which a granted ticket takes in place of its own.
-- The answers end with the largest of those that this server had seen before.
if command == 'send' then
  local expires, votes = now + ARGV[4], ARGV[6] and cjson.decode(ARGV[6])
  local waiting = now < pausedUntil and PAUSED or WAITING
  local queues, answers, fenceBefore = {}, {}, fence
  -- Tokens only have to grow within a key, so the first tickets of all keys share one.
  local firstToken, firstHead = math.max(lastToken + 1, micros)
  lastToken = firstToken

  local function carryOut(queue, id, action, vote)
    local position = #queue
    while position > 0 and queue[position].id ~= id do position = position - 1 end
    local ticket = queue[position]
    if not ticket then
      if action < 0 then return GONE end
      lastToken = lastToken + 1
      ticket = { limit = action, token = lastToken, expires = expires, since = now, state = WAITING, id = id }
      queue[#queue + 1] = ticket
      applyGrantRule(queue)
    end
    changed[ticket] = nil
    if action == REMOVE then
      table.remove(queue, position)
      applyGrantRule(queue)
      return REMOVED
    end
    if ticket.state == REVOKED then return REVOKED end
    ticket.expires = expires
    if ticket.state == WAITING then return waiting end
    if vote then ticket.token, fence = vote, math.max(fence, vote) end
    return ticket.token
  end

  for index = 1, #ids do
    local key, id, action = fields[index + 1], ids[index], actions[index]
    local queue, packed = queues[key], stored[index + 1]
    -- Most tickets are alone on their key from start to end, and need no queue to be built.
    if queue == nil and not packed and action == 1 and waiting ~= PAUSED and not votes then
      firstHead = firstHead or pack(HEAD, 1, firstToken, expires, now, GRANTED)
      queues[key], answers[index] = firstHead .. id .. '\\0', firstToken
    elseif queue == nil and action == REMOVE and packed and #packed == HEAD_SIZE + #id + 1
      and string.find(packed, id, HEAD_SIZE + 1, true) then
      queues[key], answers[index] = false, REMOVED
    else
      if queue == nil then queue = packed end
      if type(queue) ~= 'table' then queue = load(queue) end
      queues[key], answers[index] = queue, carryOut(queue, id, action, votes and votes[index])
    end
  end

  save(queues, ARGV[5])
  answers[#ids + 1] = fenceBefore
  return answers
end

-- Starts a new epoch if the hash is new or may have missed writes, and returns the epoch. Locks of
-- an earlier one may be held yet unknown here, so grants pause until those have run out.
if command == 'greet' then
  local caller = cjson.decode(ARGV[3])
  -- It is on another server, or on one that was master before and is again.
  local stale = server and (server ~= caller.server or term < caller.term
    or (epoch ~= knownEpoch and epochStart < caller.epochStart))
  if stale or not server then
    server, term, epochStart = caller.server, caller.term, math.max(now, caller.epochStart + 1)
    epoch = string.format('%.8s%.0f', server, micros)
  end
  if stale or (knownEpoch ~= '' and knownEpoch ~= epoch) then
    local longestTtl = math.max(caller.ttl, caller.longestTtl, horizon - now)
    pausedUntil = math.max(pausedUntil, math.min(now, epochStart) + longestTtl)
    lastToken, fence = math.max(lastToken, caller.lastToken), math.max(fence, caller.lastToken)
  end
  -- Instances learn the longest lease in use from the horizon, while it is still there to read.
  horizon = math.max(horizon, now + caller.ttl)
  save({})
  return { epoch, epochStart, horizon - now, math.max(lastToken, fence) }
end

if command == 'revoke' then
  local queue, count = load(stored[2]), 0
  for _, ticket in ipairs(queue) do
    if ticket.state ~= WAITING then ticket.state, changed[ticket], count = REVOKED, true, count + 1 end
  end
  save({ [ARGV[3]] = queue }, ARGV[4])
  return count
end

local function describe(queue)
  for position, ticket in ipairs(queue) do
    queue[position] = { ticket.id, ticket.limit, ticket.token, ticket.since, ticket.state }
  end
  return queue
end

if command == 'inspect' then return describe(load(stored[2])) end

-- One page of the hash. Deletes the keys whose tickets have all expired, and returns the cursor,
-- their number and, given a prefix, the other keys that have it, with their tickets.
if command == 'scan' then
  local page, prefix = redis.call('HSCAN', hash, ARGV[3], 'COUNT', 250), ARGV[4]
  local entries, found, dead = page[2], {}, 0
  for index = 1, #entries, 2 do
    local key = entries[index]
    local queue = key ~= '' and load(entries[index + 1])
    if queue and not queue[1] then
      dead = dead + redis.call('HDEL', hash, key)
    elseif queue and prefix and string.sub(key, 1, #prefix) == prefix then
      found[#found + 1] = { key, describe(queue) }
    end
  end
  return { page[1], dead, found }
end
`;

export const SCRIPT_SHA = createHash('sha1').update(SCRIPT).digest('hex');
