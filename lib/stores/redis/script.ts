import { createHash } from 'node:crypto';

export type Command = 'send' | 'greet' | 'revoke' | 'inspect' | 'scan';

/**
 * Everything that runs inside Redis. KEYS[1] is one hash with no expiry, so `volatile-*` eviction
 * spares it. Each field is a lock key, and its value is that key's tickets, packed end to end. No
 * lock key is empty, so the empty field holds the hash's own state.
 *
 * ARGV is the command, the epoch that the caller knows, and the command's own argument. Redis
 * builds every function anew for each call, so the common case comes before most of them.
 */
export const SCRIPT = /* lua */ `
local hash, command, knownEpoch, argument = KEYS[1], ARGV[1], ARGV[2], ARGV[3]

-- A ticket is its limit, token, expiry, start and state, and then its id up to a zero byte.
local HEAD, TICKET, HEAD_SIZE = '<Hdddb', '<Hdddbs', 27
local WAITING, GRANTED, REVOKED, PAUSED, REMOVED, GONE = -1, -2, -3, -4, -5, -6
-- A request's action is the limit of a ticket to queue, or one of the last two.
local SHARED, EXCLUSIVE, RENEW, REMOVE = 0, 1, -1, -2

-- A batch is the ttl and the number of requests, and then all their keys, ids, actions and, from a
-- quorum, votes. Each of these names what to add to a request's index to find its value.
local batch = command == 'send' and cjson.decode(argument) or { 0, 0 }
local ttl, count = batch[1], batch[2]
local KEY, ID, ACTION, VOTE = 2, 2 + count, 2 + 2 * count, 2 + 3 * count
local voting = batch[VOTE + 1]

-- One read gets the state and the queues of the batch.
local stored = redis.call('HMGET', hash, '', unpack(batch, KEY + 1, KEY + count))

-- An epoch lasts for as long as no ticket can have been lost.
local STATE = '<ssdddddd'
local epoch, server, term, epochStart, lastToken, pausedUntil, horizon, fence
if stored[1] then
  epoch, server, term, epochStart, lastToken, pausedUntil, horizon, fence = struct.unpack(STATE, stored[1])
end
if command ~= 'greet' and epoch ~= knownEpoch then return redis.error_reply('NEWEPOCH greet again') end

-- Takes fields and their values in turn.
local function store(entries)
  if type(redis.pcall('HSET', KEYS[1], unpack(entries))) == 'number' then return end
  -- A server that is out of memory lets a script finish once it has written, and deleting a field
  -- that no key can be counts as that. Otherwise no holder could renew.
  redis.call('HDEL', KEYS[1], '\\255')
  redis.call('HSET', KEYS[1], unpack(entries))
end

-- Most tickets are alone on their key from start to end, and need no queue to be built. An answer
-- is a token or a state, and where all requests have the same, it is returned once.
local firstUse, taken, freed, crowded = {}, { '', '' }, {}, nil
for index = 1, count do
  local key, id, action, packed = batch[KEY + index], batch[ID + index], batch[ACTION + index], stored[index + 1]
  local simple = not firstUse[key] and not voting
  firstUse[key] = firstUse[key] or index
  if simple and action == EXCLUSIVE and not packed then
    local length = #taken
    taken[length + 1], taken[length + 2] = key, id
  elseif simple and action == REMOVE and packed and #packed == HEAD_SIZE + #id + 1
    and string.find(packed, id, HEAD_SIZE + 1, true) then
    freed[#freed + 1] = key
  else
    crowded = crowded or {}
    crowded[#crowded + 1] = index
  end
end
if freed[1] then
  redis.call('HDEL', hash, unpack(freed))
  if #freed == count then return REMOVED end
end

local time = redis.call('TIME')
local micros = time[1] * 1e6 + time[2]
local now = math.floor(micros / 1000)

local takenAnswer
if taken[3] then
  -- Tokens only have to grow within a key, so all of these share one.
  lastToken = math.max(lastToken + 1, micros)
  takenAnswer = now < pausedUntil and PAUSED or lastToken
  local head = struct.pack(HEAD, EXCLUSIVE, lastToken, now + ttl, now, now < pausedUntil and WAITING or GRANTED)
  for index = 4, #taken, 2 do taken[index] = head .. taken[index] .. '\\0' end
  taken[2] = struct.pack(STATE, epoch, server, term, epochStart, lastToken, pausedUntil, horizon, fence)
  store(taken)
  if not freed[1] and not crowded then return takenAnswer end
end

-- The queues that were built, by key, and the tickets whose owners have to be told of a change.
local queues, changed = {}, {}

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
local function build(packed)
  local queue, offset = {}, 1
  while packed and offset <= #packed do
    local limit, token, expires, since, state, id, after = struct.unpack(TICKET, packed, offset)
    if expires > now then
      queue[#queue + 1] = { limit = limit, token = token, expires = expires, since = since, state = state, id = id }
    end
    offset = after
  end
  applyGrantRule(queue)
  return queue
end

local function load(key)
  return build(redis.call('HMGET', hash, key)[1])
end

-- Writes the state and the queues, and tells each changed ticket's owner alone.
local function save()
  local filled = { '', struct.pack(STATE, epoch, server, term, epochStart, lastToken, pausedUntil, horizon, fence) }
  for key, queue in pairs(queues) do
    for position, ticket in ipairs(queue) do
      queue[position] = struct.pack(TICKET, ticket.limit, ticket.token, ticket.expires, ticket.since, ticket.state, ticket.id)
    end
    if queue[1] then
      local length = #filled
      filled[length + 1], filled[length + 2] = key, table.concat(queue)
    else
      redis.call('HDEL', hash, key)
    end
  end
  store(filled)
  for ticket in pairs(changed) do
    local answer = ticket.state == GRANTED and ticket.token or ticket.state
    local channel = string.match(hash, '^(.*)locks') .. string.match(ticket.id, '^(.*)_')
    -- A notice is only a short cut, so it may fail.
    redis.pcall('PUBLISH', channel, string.format('%s %.0f %s', ticket.id, answer, epoch))
  end
end

-- A quorum sends a token for each request, which a granted ticket takes in place of its own. The
-- fence is the largest of those, and the answers end with what it was before.
if command == 'send' then
  local expires, answers = now + ttl, {}
  for index = 1, count do answers[index] = batch[ACTION + index] == EXCLUSIVE and takenAnswer or REMOVED end
  if voting then answers[count + 1] = fence end

  local function carryOut(queue, id, action, vote)
    local position = #queue
    while position > 0 and queue[position].id ~= id do position = position - 1 end
    local ticket = queue[position]
    if not ticket then
      if action == RENEW or action == REMOVE then return GONE end
      lastToken = math.max(lastToken + 1, micros)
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
    if ticket.state == WAITING then return now < pausedUntil and PAUSED or WAITING end
    if vote then ticket.token, fence = vote, math.max(fence, vote) end
    return ticket.token
  end

  for _, index in ipairs(crowded or {}) do
    local key = batch[KEY + index]
    -- What was read at the start is out of date if an earlier request has changed it.
    queues[key] = queues[key] or (firstUse[key] == index and build(stored[index + 1]) or load(key))
    answers[index] = carryOut(queues[key], batch[ID + index], batch[ACTION + index], batch[VOTE + index])
  end
  save()
  return answers
end

-- Starts a new epoch if the hash is new or may have missed writes, and returns the epoch. Locks of
-- an earlier one may be held yet unknown here, so grants pause until those have run out.
if command == 'greet' then
  local caller = cjson.decode(argument)
  -- It is on another server, or on one that was master before and is again.
  local stale = epoch and (server ~= caller.server or term < caller.term
    or (epoch ~= knownEpoch and epochStart < caller.epochStart))
  if not epoch then lastToken, pausedUntil, horizon, fence = 0, 0, 0, 0 end
  if stale or not epoch then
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
  save()
  return { epoch, epochStart, horizon - now, math.max(lastToken, fence) }
end

if command == 'revoke' then
  local queue, holders = load(argument), 0
  for _, ticket in ipairs(queue) do
    if ticket.state ~= WAITING then ticket.state, changed[ticket], holders = REVOKED, true, holders + 1 end
  end
  queues[argument] = queue
  save()
  return holders
end

local function describe(queue)
  for position, ticket in ipairs(queue) do
    queue[position] = { ticket.id, ticket.limit, ticket.token, ticket.since, ticket.state }
  end
  return queue
end

if command == 'inspect' then return describe(load(argument)) end

-- One page of the hash. Deletes the keys whose tickets have all expired, and returns the cursor,
-- their number and, given a prefix, the other keys that have it, with their tickets.
if command == 'scan' then
  local cursor, prefix = unpack(cjson.decode(argument))
  local page = redis.call('HSCAN', hash, cursor, 'COUNT', 250)
  local entries, found, dead = page[2], {}, 0
  for index = 1, #entries, 2 do
    local key = entries[index]
    local queue = key ~= '' and build(entries[index + 1])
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
