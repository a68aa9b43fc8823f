import { createHash } from 'node:crypto';

/**
 * Everything that runs inside Redis. KEYS[1] is one hash with no expiry, so `volatile-*` eviction
 * spares it. Each field is a lock key, and its value is that key's tickets, packed end to end. No
 * lock key is empty, so the empty field holds the hash's own state.
 *
 * ARGV is the command, the epoch that the caller knows, and the command's own arguments. Redis
 * builds every function anew for each call, so the common case comes before most of them.
 */
export const SCRIPT = /* lua */ `
local hash, command, knownEpoch = KEYS[1], ARGV[1], ARGV[2]

-- A ticket is its limit, token, expiry, start and state, and then its id up to a zero byte.
local HEAD, TICKET, HEAD_SIZE = '<Hdddb', '<Hdddbs', 27
local WAITING, GRANTED, REVOKED, PAUSED, REMOVED, GONE = -1, -2, -3, -4, -5, -6
-- A request's action is the limit of a ticket to queue, or one of the last two.
local SHARED, EXCLUSIVE, RENEW, REMOVE = 0, 1, -1, -2

-- One read gets the state and the queues that the command is about.
local fields, ids, actions, ttl, channelPrefix, votes
if command == 'send' then
  fields, ids, actions, ttl, channelPrefix, votes = unpack(cjson.decode(ARGV[3]))
elseif command == 'revoke' or command == 'inspect' then
  fields, channelPrefix = { '', ARGV[3] }, ARGV[4]
else
  fields = { '' }
end
local stored = redis.call('HMGET', hash, unpack(fields))

-- An epoch lasts for as long as no ticket can have been lost.
local STATE = '<ssdddddd'
local epoch, server, term, epochStart, lastToken, pausedUntil, horizon, fence
if stored[1] then
  epoch, server, term, epochStart, lastToken, pausedUntil, horizon, fence = struct.unpack(STATE, stored[1])
end
if command ~= 'greet' and epoch ~= knownEpoch then return redis.error_reply('NEWEPOCH greet again') end

-- Stores packed queues by key, and deletes those that are empty. The state goes along, if given.
local function write(queues, state)
  local empty, filled, length = {}, { '', state }, 2
  for key, packed in pairs(queues) do
    if packed == '' then
      empty[#empty + 1] = key
    else
      filled[length + 1], filled[length + 2], length = key, packed, length + 2
    end
  end
  if empty[1] then redis.call('HDEL', KEYS[1], unpack(empty)) end
  if state and type(redis.pcall('HSET', KEYS[1], unpack(filled))) == 'table' then
    -- A server that is out of memory lets a script finish once it has written, and deleting a
    -- field that no key can be counts as that. Otherwise no holder could renew.
    redis.call('HDEL', KEYS[1], '\\255')
    redis.call('HSET', KEYS[1], unpack(filled))
  end
end

-- Most tickets are alone on their key from start to end, and need no queue to be built. This
-- removes such tickets, and finds the keys that are free. An answer is a token or a state, and
-- where all requests have the same, it is returned once.
local packedQueues, free, others = {}, {}, {}
for index = 1, ids and #ids or 0 do
  local key, id, action, packed = fields[index + 1], ids[index], actions[index], stored[index + 1]
  local simple = not packedQueues[key] and not votes
  if simple and action == EXCLUSIVE and not packed then
    packedQueues[key], free[#free + 1] = '', index
  elseif simple and action == REMOVE and packed and #packed == HEAD_SIZE + #id + 1
    and string.find(packed, id, HEAD_SIZE + 1, true) then
    packedQueues[key] = ''
  else
    packedQueues[key], others[#others + 1] = packedQueues[key] or packed or '', index
  end
end
if ids and ids[1] and not free[1] and not others[1] then
  write(packedQueues)
  return REMOVED
end

local time = redis.call('TIME')
local micros = time[1] * 1e6 + time[2]
local now = math.floor(micros / 1000)

local freeAnswer
if free[1] then
  -- Tokens only have to grow within a key, so all of these share one.
  lastToken = math.max(lastToken + 1, micros)
  freeAnswer = now < pausedUntil and PAUSED or lastToken
  local head = struct.pack(HEAD, EXCLUSIVE, lastToken, now + ttl, now, now < pausedUntil and WAITING or GRANTED)
  for _, index in ipairs(free) do packedQueues[fields[index + 1]] = head .. ids[index] .. '\\0' end
  if #free == #ids then
    write(packedQueues, struct.pack(STATE, epoch, server, term, epochStart, lastToken, pausedUntil, horizon, fence))
    return freeAnswer
  end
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

-- Writes everything, and tells each changed ticket's owner alone.
local function save()
  for key, queue in pairs(queues) do
    for position, ticket in ipairs(queue) do
      queue[position] = struct.pack(TICKET, ticket.limit, ticket.token, ticket.expires, ticket.since, ticket.state, ticket.id)
    end
    packedQueues[key] = table.concat(queue)
  end
  write(packedQueues, struct.pack(STATE, epoch, server, term, epochStart, lastToken, pausedUntil, horizon, fence))
  for ticket in pairs(changed) do
    local answer = ticket.state == GRANTED and ticket.token or ticket.state
    local notice = string.format('%s %.0f %s', ticket.id, answer, epoch)
    -- A notice is only a short cut, so it may fail.
    redis.pcall('PUBLISH', channelPrefix .. string.match(ticket.id, '^(.*)_'), notice)
  end
end

-- A quorum sends a token for each request, which a granted ticket takes in place of its own. The
-- fence is the largest of those, and the answers end with what it was before.
if command == 'send' then
  local expires, answers = now + ttl, {}
  for index = 1, #ids do answers[index] = REMOVED end
  for _, index in ipairs(free) do answers[index] = freeAnswer end
  if votes then answers[#ids + 1] = fence end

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

  for _, index in ipairs(others) do
    local key = fields[index + 1]
    queues[key] = queues[key] or build(packedQueues[key])
    answers[index] = carryOut(queues[key], ids[index], actions[index], votes and votes[index])
  end
  save()
  return answers
end

-- Starts a new epoch if the hash is new or may have missed writes, and returns the epoch. Locks of
-- an earlier one may be held yet unknown here, so grants pause until those have run out.
if command == 'greet' then
  local caller = cjson.decode(ARGV[3])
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
  local queue, count = build(stored[2]), 0
  for _, ticket in ipairs(queue) do
    if ticket.state ~= WAITING then ticket.state, changed[ticket], count = REVOKED, true, count + 1 end
  end
  queues[ARGV[3]] = queue
  save()
  return count
end

local function describe(queue)
  for position, ticket in ipairs(queue) do
    queue[position] = { ticket.id, ticket.limit, ticket.token, ticket.since, ticket.state }
  end
  return queue
end

if command == 'inspect' then return describe(build(stored[2])) end

-- One page of the hash. Deletes the keys whose tickets have all expired, and returns the cursor,
-- their number and, given a prefix, the other keys that have it, with their tickets.
if command == 'scan' then
  local page, prefix = redis.call('HSCAN', hash, ARGV[3], 'COUNT', 250), ARGV[4]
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
