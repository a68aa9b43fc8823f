/**
 * Reads the sets of tied requests, each as its first and last index. Needs `LAYOUT` and `stored`.
 * Gives `ties`: for each request whose set has a key in use, the set's first id and its keys.
 */
export const TIES = /* lua */ `
local ties, bounds = {}, count > 1 and ARGV[5] and cjson.decode(ARGV[5])
for set = 1, bounds and #bounds or 0, 2 do
  local first, last, anyInUse = bounds[set], bounds[set + 1], false
  for index = first, last do anyInUse = anyInUse or stored[index + 1] end
  if anyInUse then
    local tie = cjson.encode({ batch[ID + first], unpack(batch, KEY + first, KEY + last) })
    for index = first, last do ties[index] = tie end
  end
end
`;

/**
 * Most queues are a few live, exclusive tickets, which need little of `QUEUES`. If all the requests
 * that are left are about such queues, this carries them out. Otherwise it writes nothing.
 *
 * Only here can tickets be tied. A tied ticket waits until it can be granted with the rest of its
 * set, and meanwhile others pass it. Its tie is stored behind it in the form of an expired ticket,
 * so any other script drops the tie, and leaves an ordinary ticket.
 *
 * Needs `TIES`, `LONE_TICKETS` and `NOTIFY`.
 */
export const SHORT_QUEUES = /* lua */ `
local MOST_PASSES = 8
-- The limit that a tie is stored with, and the first byte of a summary's id.
local TIE_MARK, SUMMARY_MARK = 65535, 35
-- A ticket is an array, which costs far less to build than a table with named fields.
local TOKEN, EXPIRES, SINCE, STATE, NAME, TIE, PASSES, TOLD = 1, 2, 3, 4, 5, 6, 7, 8
local short, edited, granted = {}, {}, {}

-- Returns nothing for any other kind of queue.
local function read(key)
  if short[key] then return short[key] end
  local queue, offset, index = {}, 1, firstUse[key]
  -- What was read at the start is out of date if a lone ticket has changed it.
  local packed = (index and answers[index] == GONE and { stored[index + 1] } or redis.call('HMGET', hash, key))[1] or ''
  while offset <= #packed do
    local limit, token, ends, since, state, id, after = struct.unpack(TICKET, packed, offset)
    if ends == 0 and limit == TIE_MARK then
      queue[#queue][TIE], queue[#queue][PASSES] = id, token
    elseif limit ~= EXCLUSIVE or ends <= now or #queue == NEAR or string.byte(id) == SUMMARY_MARK then
      return
    else
      queue[#queue + 1] = { token, ends, since, state, id, false, 0, false }
    end
    offset = after
  end
  short[key] = queue
  return queue
end

-- Tokens stay in their places, so they grow in the order of the grants.
local function admit(key, position)
  local queue = short[key]
  local ticket = queue[position]
  for place = position, 2, -1 do
    local passed = queue[place - 1]
    queue[place], passed[TOKEN], ticket[TOKEN] = passed, ticket[TOKEN], passed[TOKEN]
    passed[PASSES] = passed[PASSES] + 1
    if passed[PASSES] >= MOST_PASSES then passed[TIE] = false end
  end
  ticket[STATE], ticket[SINCE], ticket[TIE] = GRANTED, now + ticket[SINCE] % 1, false
  queue[1], edited[key], granted[#granted + 1] = ticket, true, ticket
end

-- Grants a set if only tied tickets are ahead of each of its own, and says whether it did.
local function admitSet(tie)
  local keys, positions = cjson.decode(tie), {}
  for index = 2, #keys do
    local blocked = false
    for position, ticket in ipairs(read(keys[index]) or {}) do
      if ticket[TIE] == tie and blocked then return false end
      if ticket[TIE] == tie then positions[index] = position end
      blocked = blocked or not ticket[TIE]
    end
  end
  for index = 2, #keys do
    if positions[index] then admit(keys[index], positions[index]) end
  end
  return true
end

local function carryOutAll()
  local tickets = {}
  for _, index in ipairs(crowded) do
    local key, id, action = batch[KEY + index], batch[ID + index], batch[ACTION + index]
    local queue, position, taken = read(key), nil, false
    if not queue then return false end
    for place = 1, #queue do
      if queue[place][NAME] == id then position = place end
      taken = taken or not queue[place][TIE]
    end
    edited[key] = true
    if position and action == REMOVE then
      table.remove(queue, position)
      tickets[index] = REMOVED
    elseif position then
      local ticket = queue[position]
      if ticket[STATE] ~= REVOKED then ticket[EXPIRES] = math.max(ticket[EXPIRES], expires) end
      tickets[index], ticket[TIE], ticket[TOLD] = ticket, false, true
    elseif action < 0 or action >= IF_FREE and taken then
      tickets[index] = action < 0 and GONE or BUSY
    elseif #queue == NEAR then
      return false
    else
      lastToken = lastToken + 1
      tickets[index] = { lastToken, expires, now + LEASED, WAITING, id, ties[index] or false, 0, true }
      queue[#queue + 1] = tickets[index]
    end
  end
  -- Only now, as a set may need several of the keys that this batch frees.
  for _, index in ipairs(crowded) do
    local key = batch[KEY + index]
    for position, ticket in ipairs(short[key]) do
      if ticket[STATE] ~= WAITING then break end
      if not ticket[TIE] then admit(key, position) break end
      if admitSet(ticket[TIE]) then break end
    end
  end
  for index, ticket in pairs(tickets) do
    answers[index] = type(ticket) == 'number' and ticket or ticket[ticket[STATE] == GRANTED and TOKEN or STATE]
  end
  return true
end

if carryOutAll() then
  local entries = { '', packState() }
  for key in pairs(edited) do
    local packed = ''
    for _, ticket in ipairs(short[key]) do
      packed = packed .. struct.pack(TICKET, EXCLUSIVE, unpack(ticket, TOKEN, NAME))
      if ticket[TIE] then packed = packed .. struct.pack(TICKET, TIE_MARK, ticket[PASSES], 0, 0, WAITING, ticket[TIE]) end
    end
    if packed == '' then redis.call('HDEL', hash, key) else entries[#entries + 1], entries[#entries + 2] = key, packed end
  end
  store(entries)
  for _, ticket in ipairs(granted) do
    if not ticket[TOLD] then notify(ticket[NAME], ticket[TOKEN]) end
  end
  return answers
end
`;
