import { createHash } from 'node:crypto';

/**
 * Everything that runs inside Redis. KEYS[1] is one hash with no expiry, so `volatile-*` eviction
 * spares it. Each field is a lock key, and its value is that key's queue. No lock key is empty, so
 * the empty field holds the hash's own state. All values are MessagePack arrays.
 *
 * ARGV is the command, the epoch that the caller knows, and the command's own arguments.
 */
export const SCRIPT = /* lua */ `
local hash, command, knownEpoch = KEYS[1], ARGV[1], ARGV[2]

-- A ticket, and the states that it can be in.
local ID, LIMIT, TOKEN, EXPIRES, SINCE, STATE = 1, 2, 3, 4, 5, 6
local WAITING, GRANTED, REVOKED = -1, -2, -3
local PAUSED, REMOVED, GONE = -4, -5, -6
local SHARED = 0

-- The hash's own state. An epoch lasts for as long as no ticket can have been lost.
local EPOCH, SERVER, EPOCH_START, LAST_TOKEN, PAUSED_UNTIL, HORIZON, FENCE = 1, 2, 3, 4, 5, 6, 7
local state

local encode, decode = cmsgpack.pack, cmsgpack.unpack
local time = redis.call('TIME')
local micros = time[1] * 1e6 + time[2]
local now = math.floor(micros / 1000)

-- Applies the grant rule. Tickets that it grants go into \`changed\`.
local function grant(queue, changed)
  if now < state[PAUSED_UNTIL] then return end
  local smallest = math.huge
  for position = 1, #queue do
    local ticket = queue[position]
    if ticket[LIMIT] ~= SHARED and ticket[LIMIT] < smallest then smallest = ticket[LIMIT] end
    if position > smallest then return end
    if ticket[STATE] == WAITING then
      ticket[STATE], ticket[SINCE] = GRANTED, now
      changed[ticket] = true
    end
  end
end

-- The tickets of a stored queue that have not expired.
local function load(stored, changed)
  if not stored then return {} end
  local queue = decode(stored)
  for position = #queue, 1, -1 do
    if queue[position][EXPIRES] <= now then table.remove(queue, position) end
  end
  grant(queue, changed)
  return queue
end

-- Writes the state and the queues, a table by key, with one call for each kind of write.
local function save(queues)
  -- No key is the byte 255. Deleting it counts as a write, and once a script has written, a server
  -- that is out of memory lets it finish. Otherwise a holder could neither renew nor release.
  local empty, filled = { '\\255' }, { '', encode(state) }
  for key, queue in pairs(queues) do
    if queue[1] then
      local length = #filled
      filled[length + 1], filled[length + 2] = key, encode(queue)
    else
      empty[#empty + 1] = key
    end
  end
  redis.call('HDEL', hash, unpack(empty))
  redis.call('HSET', hash, unpack(filled))
end

-- Tells each ticket's owner, and nobody else. A notice is only a short cut, so it may fail.
local function announce(changed, channelPrefix)
  for ticket in pairs(changed) do
    local id = ticket[ID]
    local answer = ticket[STATE] == GRANTED and ticket[TOKEN] or ticket[STATE]
    local notice = string.format('%s %.0f %s', id, answer, state[EPOCH])
    redis.pcall('PUBLISH', channelPrefix .. string.match(id, '^(.*)_'), notice)
  end
end

-- Starts a new epoch if this is another server or the hash is new, and returns the epoch. A caller
-- that knew another one may hold locks that are lost here, so grants pause until those run out.
if command == 'greet' then
  local server, ttl, longestTtl, lastToken = ARGV[3], tonumber(ARGV[4]), tonumber(ARGV[5]), tonumber(ARGV[6])
  local stored = redis.call('HGET', hash, '')
  state = stored and decode(stored) or { '', false, 0, 0, 0, 0, 0 }
  local moved = stored and state[SERVER] ~= server
  if state[SERVER] ~= server then
    state[EPOCH], state[SERVER], state[EPOCH_START] = string.format('%.8s%.0f', server, micros), server, now
  end
  if moved or (knownEpoch ~= '' and knownEpoch ~= state[EPOCH]) then
    local pause = math.max(ttl, longestTtl, state[HORIZON] - now)
    state[PAUSED_UNTIL] = math.max(state[PAUSED_UNTIL], state[EPOCH_START] + pause)
    state[LAST_TOKEN] = math.max(state[LAST_TOKEN], lastToken)
    state[FENCE] = math.max(state[FENCE], lastToken)
  end
  -- Instances learn the longest lease in use from the horizon, while it is still there to read.
  state[HORIZON] = math.max(state[HORIZON], now + ttl)
  save({})
  return { state[EPOCH], state[HORIZON] - now, math.max(state[LAST_TOKEN], state[FENCE]) }
end

-- The keys to load, after the state's own field.
local fields, requests = { '' }
if command == 'send' then
  requests = cjson.decode(ARGV[5])
  for index = 1, #requests / 4 do fields[index + 1] = requests[index * 4 - 2] end
elseif command ~= 'scan' then
  fields[2] = ARGV[3]
end
local stored = redis.call('HMGET', hash, unpack(fields))
state = stored[1] and decode(stored[1])
if not state or state[EPOCH] ~= knownEpoch then return redis.error_reply('NEWEPOCH greet again') end

-- Requests come as a flat list of action, key, id and limit. Each answer is a token or a state.
-- A quorum also sends a token for each request, which a granted ticket takes in place of its own.
-- The answers end with the largest of those that this server had seen before.
if command == 'send' then
  local channelPrefix, expires = ARGV[3], now + ARGV[4]
  local votes = ARGV[6] and cjson.decode(ARGV[6])
  local waiting = now < state[PAUSED_UNTIL] and PAUSED or WAITING
  local queues, changed, answers, fence = {}, {}, {}, state[FENCE]
  state[LAST_TOKEN] = math.max(state[LAST_TOKEN], micros)

  for index = 1, #fields - 1 do
    local action, key, id = requests[index * 4 - 3], fields[index + 1], requests[index * 4 - 1]
    local queue = queues[key] or load(stored[index + 1], changed)
    queues[key] = queue
    local position = #queue
    while position > 0 and queue[position][ID] ~= id do position = position - 1 end
    local ticket = queue[position]

    if not ticket and action == 'queue' then
      state[LAST_TOKEN] = state[LAST_TOKEN] + 1
      ticket = { id, requests[index * 4], state[LAST_TOKEN], expires, now, WAITING }
      queue[#queue + 1] = ticket
      grant(queue, changed)
    end

    if not ticket then
      answers[index] = GONE
    elseif action == 'remove' then
      table.remove(queue, position)
      if queue[1] then grant(queue, changed) end
      answers[index] = REMOVED
    elseif ticket[STATE] == REVOKED then
      answers[index] = REVOKED
    else
      ticket[EXPIRES] = expires
      if votes and ticket[STATE] == GRANTED then
        ticket[TOKEN], state[FENCE] = votes[index], math.max(state[FENCE], votes[index])
      end
      answers[index] = ticket[STATE] == GRANTED and ticket[TOKEN] or waiting
    end
    if ticket then changed[ticket] = nil end
  end

  save(queues)
  announce(changed, channelPrefix)
  answers[#answers + 1] = fence
  return answers
end

if command == 'revoke' then
  local key, channelPrefix, changed = ARGV[3], ARGV[4], {}
  local queue, count = load(stored[2], changed), 0
  for _, ticket in ipairs(queue) do
    if ticket[STATE] ~= WAITING then ticket[STATE], changed[ticket], count = REVOKED, true, count + 1 end
  end
  save({ [key] = queue })
  announce(changed, channelPrefix)
  return count
end

if command == 'inspect' then return load(stored[2], {}) end

-- One page of the hash. Deletes the keys whose tickets have all expired, and returns the cursor,
-- their number and, given a prefix, the other keys that have it, with their tickets.
if command == 'scan' then
  local page, prefix = redis.call('HSCAN', hash, ARGV[3], 'COUNT', 250), ARGV[4]
  local entries, found, dead = page[2], {}, 0
  for index = 1, #entries, 2 do
    local key = entries[index]
    local queue = key ~= '' and load(entries[index + 1], {})
    if queue and not queue[1] then
      dead = dead + redis.call('HDEL', hash, key)
    elseif queue and prefix and string.sub(key, 1, #prefix) == prefix then
      found[#found + 1] = { key, queue }
    end
  end
  return { page[1], dead, found }
end
`;

export const SCRIPT_SHA = createHash('sha1').update(SCRIPT).digest('hex');
