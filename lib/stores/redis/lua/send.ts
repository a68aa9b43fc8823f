import { NOTIFY, QUEUES, TICKETS } from './queue.js';
import { script } from './script.js';
import { SHORT_QUEUES, TIES } from './short-queues.js';
import { GUARD, NOTE_TTL, STATE } from './state.js';

/**
 * A request's action is the limit of a ticket to queue, perhaps plus IF_FREE, or one of the others.
 * Gives what `TICKETS` does, the actions, `NEAR` and `isAlone`.
 */
const ACTIONS = /* lua */ `${TICKETS}
-- A holder renews and a waiter polls.
local RENEW, REMOVE, POLL, IF_FREE = -1, -2, -3, 65536
-- With more waiters ahead than this, a waiter need not poll often.
local NEAR = 16

local function isAlone(packed, id)
  return packed and #packed == HEAD_SIZE + #id + 1 and string.find(packed, id, HEAD_SIZE + 1, true)
end
`;

/** Gives `batch`, `inUse`, and `stored`: the state and then each request's queue, from one read. */
const READ_BATCH = /* lua */ `
local batch = cjson.decode(ARGV[4])
local stored = redis.call('HMGET', KEYS[1], '', unpack(batch, 2, 1 + batch[1]))
local inUse = batch[1] > 0
`;

/** Needs `batch`. Gives `count`, `voting`, and the offsets `KEY`, `ID`, `ACTION` and `VOTE`. */
const LAYOUT = /* lua */ `
-- A batch is the number of requests, and then all their keys, ids, actions and, from a quorum,
-- votes. Each of these names what to add to a request's index to find its value.
local count = batch[1]
local KEY, ID, ACTION, VOTE = 1, 1 + count, 1 + 2 * count, 1 + 3 * count
local voting = batch[VOTE + 1]
`;

/**
 * To remove tickets that are alone on their keys grants nothing, so it is right in any epoch. Needs
 * `ACTIONS`, `LAYOUT` and `stored`.
 */
const FREE_ALL = /* lua */ `
local leaving = 0
for index = 1, count do
  if batch[ACTION + index] ~= REMOVE or not isAlone(stored[index + 1], batch[ID + index]) then break end
  leaving = index
end
if leaving == count and count > 0 then
  redis.call('HDEL', KEYS[1], unpack(batch, KEY + 1, KEY + count))
  return REMOVED
end
`;

/** `READ_BATCH` and `FREE_ALL` for one request. Gives `key`, `id`, `action`, `inUse` and `stored`. */
const FREE_ONE = /* lua */ `
local key, id, action, inUse = ARGV[4], ARGV[5], tonumber(ARGV[6]), true
local stored = redis.call('HMGET', KEYS[1], '', key)
if action == REMOVE and isAlone(stored[2], id) then
  redis.call('HDEL', KEYS[1], key)
  return REMOVED
end
`;

/** Takes a free key. Needs `FREE_ONE` and `STATE`. Otherwise it gives the request as a `batch`. */
const TAKE_ONE = /* lua */ `
if not stored[2] and action >= 0 and now >= pausedUntil then
  lastToken = math.max(lastToken + 1, micros)
  store({ '', packState(), key, struct.pack(TICKET, action % IF_FREE, lastToken, now + ttl, now + LEASED, GRANTED, id) })
  return lastToken
end
local batch = { 1, key, id, action }
`;

/**
 * Most tickets are alone on their key from start to end, and need no queue to be built. Needs
 * `ACTIONS`, `TIES` and `STATE`. Gives `expires`, the `answers` so far, `firstUse` (each key's first
 * request), `crowded` (the requests that are left) and `exclusive` (whether those may be short queues).
 */
const LONE_TICKETS = /* lua */ `
local expires, usual = now + ttl, not voting and now >= pausedUntil
-- Tokens only have to grow within a key, so all the lone tickets of a batch share one.
lastToken = math.max(lastToken + 1, micros)
local exclusive, newHead, newAction = usual, nil, nil

local answers, firstUse, written, length, freed, crowded, taken = {}, {}, { '', packState() }, 2, nil, nil, 0
for index = 1, count do
  local key, action, packed = batch[KEY + index], batch[ACTION + index], stored[index + 1]
  local simple, head = false, nil
  if not firstUse[key] then firstUse[key], simple = index, usual and not ties[index] end
  if simple and not packed and action >= 0 then
    if action ~= newAction then
      newHead, newAction = struct.pack(HEAD, action % IF_FREE, lastToken, expires, now + LEASED, GRANTED), action
    end
    answers[index], head, taken = lastToken, newHead, taken + 1
  elseif simple and action == REMOVE and isAlone(packed, batch[ID + index]) then
    answers[index], freed = REMOVED, freed or {}
    freed[#freed + 1] = key
  elseif simple and action == RENEW and isAlone(packed, batch[ID + index]) then
    local limit, token, ends, since, state = struct.unpack(HEAD, packed)
    if state == GRANTED and ends > now then
      answers[index], head = token, struct.pack(HEAD, limit, token, math.max(ends, expires), since, state)
    end
  end
  if head then
    written[length + 1], written[length + 2], length = key, head .. batch[ID + index] .. '\\0', length + 2
  elseif not answers[index] then
    answers[index], crowded = GONE, crowded or {}
    crowded[#crowded + 1] = index
    -- A queue starts with its first ticket's limit, which rules most others out at once.
    exclusive = exclusive and (action < 0 or action % IF_FREE == EXCLUSIVE) and (not packed or string.byte(packed) == EXCLUSIVE)
  end
end
if freed then redis.call('HDEL', hash, unpack(freed)) end
if length > 2 or not crowded then store(written) end
if not crowded then return taken == count and lastToken or answers end
`;

/** Carries out the requests that are left. Needs `LONE_TICKETS` and `QUEUES`. */
const QUEUED_TICKETS = /* lua */ `
-- Until then a replaced master may give away the keys whose tickets expire there, so none of those
-- can be kept here. No check on a master is relied on for longer than this.
local FAILOVER, checkLifetime = 0, math.min(1500, longestTtl * 0.15)
local contestedUntil = now < pausedUntil and pauseReason == FAILOVER and not voting and epochStart + checkLifetime or 0

-- A quorum sends a token for each request, which a granted ticket takes in place of its own. The
-- largest of those is kept as quorumToken.
local function carryOut(queue, id, action, vote)
  local ticket, position, index = find(queue, id)
  if not ticket then
    if action == RENEW or action == POLL or action == REMOVE then return GONE end
    lastToken = lastToken + 1
    ticket = { limit = action % IF_FREE, token = lastToken, expires = expires, since = now + LEASED, state = WAITING, id = id }
    local free = #queue.line == queue.holders and queue.holders < math.min(queue.smallest, limitOf(ticket))
    if action >= IF_FREE and not free and now >= pausedUntil then return BUSY end
    queue.line = queue.line .. place(queue, ticket)
    position = #queue.line
    grant(queue)
  end
  changed[ticket] = nil
  if action == REMOVE then
    remove(queue, ticket, position, index)
    return REMOVED
  end
  if ticket.state == REVOKED then return REVOKED end
  if action == RENEW and ticket.expires < contestedUntil then return GONE end
  prolong(queue, ticket, expires)
  -- A grant that its owner has not heard of may date from after the loss that the pause is for.
  if now < pausedUntil and (ticket.state == WAITING or action ~= RENEW and not vote) then return PAUSED end
  if ticket.state == WAITING then return position - queue.holders > NEAR and FAR_BACK or WAITING end
  if vote then ticket.token, quorumToken = vote, math.max(quorumToken, vote) end
  return ticket.token
end

answers[count + 1], answers[count + 2], answers[count + 3] = quorumToken, math.max(0, pausedUntil - now), pauseReason
for _, index in ipairs(crowded) do
  local key = batch[KEY + index]
  -- What was read at the start is out of date if an earlier request has changed it.
  local queue = load(key, firstUse[key] == index and stored[index + 1])
  answers[index] = carryOut(queue, batch[ID + index], batch[ACTION + index], batch[VOTE + index])
end
save()
return answers
`;

const OPEN = STATE + GUARD + NOTE_TTL;
const IF_SHORT = `if exclusive then${SHORT_QUEUES}end`;
const ANY_BATCH = TIES + LONE_TICKETS + NOTIFY + IF_SHORT + QUEUES + QUEUED_TICKETS;

/**
 * Carries out a batch of requests. An answer is a token or a state, and one that is the same for
 * all may be returned once. Otherwise the answers may be followed by `quorumToken` as it was before,
 * what is left of a pause, and its reason. Redis builds every function anew for each call, so the
 * common cases come before most of them.
 */
export const SEND = script(ACTIONS, READ_BATCH, LAYOUT, FREE_ALL, OPEN, ANY_BATCH);

/** The same for one request, given as its key, id and action, which spares both ends the JSON. */
export const SEND_ONE = script(ACTIONS, FREE_ONE, OPEN, TAKE_ONE, LAYOUT, ANY_BATCH);
