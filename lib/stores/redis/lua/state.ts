// The scripts about tickets have one key: a hash with no expiry, which `volatile-*` eviction spares.
// Each field is a lock key. No lock key is empty, so the empty field holds the hash's own state.
//
// Their arguments start with the epoch that the caller knows, the start of the `run_id` that it
// expects, and its `ttl`. An epoch lasts for as long as no ticket can have been lost.

/**
 * Reads the state and the time. Needs `stored`, whose first entry is the packed state. Gives `hash`,
 * `ttl`, `now`, `micros`, a local for each field of the state, `packState` and `store`.
 */
export const STATE = /* lua */ `
local hash, ttl = KEYS[1], tonumber(ARGV[3])
local time = redis.call('TIME')
local micros = time[1] * 1e6 + time[2]
local now = math.floor(micros / 1000)

local epoch, server, failovers, epochStart, lastToken, pausedUntil = '', '', 0, 0, 0, 0
local longestTtlUntil, quorumToken, longestTtl, pauseReason, sweepAt, sweepCursor = now, 0, 0, 0, 0, '0'
if stored[1] then
  local rest
  epoch, server, failovers, epochStart, lastToken, pausedUntil, longestTtlUntil, quorumToken, rest =
    struct.unpack('<ssdddddd', stored[1])
  -- What version 0.1 stored ends here.
  longestTtl = longestTtlUntil - now
  if rest <= #stored[1] then longestTtl, pauseReason, sweepAt, sweepCursor = struct.unpack('<dbds', stored[1], rest) end
end

local function packState()
  return struct.pack('<ssdddddddbds', epoch, server, failovers, epochStart, lastToken, pausedUntil,
    longestTtlUntil, quorumToken, longestTtl, pauseReason, sweepAt, sweepCursor)
end

-- Takes fields and their values in turn.
local function store(entries)
  if type(redis.pcall('HSET', hash, unpack(entries))) == 'number' then return end
  -- A server that is out of memory lets a script finish once it has written, and deleting a field
  -- that no key can be counts as that. Otherwise no holder could renew.
  redis.call('HDEL', hash, '\\255')
  redis.call('HSET', hash, unpack(entries))
end
`;

/**
 * Stops a caller that has missed a loss of data, or whose proxy has moved on to another server.
 * Needs `STATE`.
 */
export const GUARD = /* lua */ `
if epoch ~= ARGV[1] or ARGV[2] ~= '' and not string.find(redis.call('INFO', 'server'), ARGV[2], 1, true) then
  return redis.error_reply('NEWEPOCH join the epoch again')
end
`;

/**
 * Keeps the longest `ttl` in use in the state, where instances learn it while it is still there to
 * read. A new one is announced at once. It lapses with its last lease, or after five minutes if no
 * instance repeats it. While none is in use, the state has the shortest that an instance would use.
 *
 * Needs `STATE`, and `inUse`: whether a lease with the caller's `ttl` may be live.
 */
export const NOTE_TTL = /* lua */ `
local lapsed = now >= longestTtlUntil or now >= longestTtlUntil - longestTtl + 300000
if inUse and (lapsed or ttl >= longestTtl) then
  if lapsed or ttl > longestTtl then
    redis.pcall('PUBLISH', string.match(hash, '^(.*)locks') .. 'departures', ARGV[3] .. ' ' .. hash)
  end
  longestTtl, longestTtlUntil = ttl, now + ttl
elseif lapsed and (ttl < longestTtl or longestTtl == 0) then
  longestTtl, longestTtlUntil = ttl, now
end
`;

/** Gives `stored`. */
export const READ = /* lua */ `
local stored = redis.call('HMGET', KEYS[1], '')
`;

/** How a script starts that reads nothing else along with the state. Gives what `STATE` does. */
export const OPENING = READ + STATE + GUARD;
