import { TICKETS } from './queue.js';
import { script } from './script.js';
import { NOTE_TTL, OPENING, READ, STATE } from './state.js';

/** Changes nothing. Not every server lets a script read its `run_id`. */
export const READ_EPOCH = script(
  READ,
  STATE,
  /* lua */ `
local info = redis.pcall('INFO', 'server')
local runId = type(info) == 'string' and string.match(info, 'run_id:(%w+)') or ''
return { runId, epoch, server, now, failovers, epochStart, longestTtl }
`,
);

/** Writes what the caller made of `READ_EPOCH`: perhaps a new epoch, and perhaps a pause. */
export const JOIN_EPOCH = script(
  OPENING,
  /* lua */ `
local caller = cjson.decode(ARGV[4])
local inUse = caller.inUse
${NOTE_TTL}
if caller.begins then
  server, failovers, epochStart = caller.server, caller.failovers, caller.epochStart
  epoch = string.format('%.8s%.0f', server, micros)
end
if caller.pausedUntil > pausedUntil then
  if caller.begins or now >= pausedUntil then pauseReason = caller.pauseReason end
  pausedUntil = caller.pausedUntil
  -- A ticket that waits out the pause needs a larger token than an old master may still hand out.
  lastToken = math.max(lastToken, pausedUntil * 1000)
end
if epoch ~= caller.epoch then
  lastToken, quorumToken = math.max(lastToken, caller.lastToken), math.max(quorumToken, caller.lastToken)
end
store({ '', packState() })
return { epoch, epochStart, longestTtl, math.max(lastToken, quorumToken) }
`,
);

/**
 * Deletes the fields of one page whose tickets have all expired. The cursor and the time of the
 * next page are in the state, so any number of instances together sweep no more than one would.
 */
export const SWEEP = script(
  TICKETS,
  OPENING,
  /* lua */ `
local interval, inUse, dead = tonumber(ARGV[4]), ARGV[5] == 'true', 0
${NOTE_TTL}
local WORTH_GOING_ON = 25

local function isLive(packed)
  local offset = 1
  while offset <= #packed do
    local _, _, expires, _, _, _, after = struct.unpack(TICKET, packed, offset)
    if expires > now then return true end
    offset = after
  end
end

if now >= sweepAt or sweepAt > now + interval then
  local page = redis.call('HSCAN', hash, sweepCursor, 'COUNT', 250)
  local entries = page[2]
  for index = 1, #entries, 2 do
    if entries[index] ~= '' and not isLive(entries[index + 1]) then dead = dead + redis.call('HDEL', hash, entries[index]) end
  end
  sweepCursor, sweepAt = page[1], dead >= WORTH_GOING_ON and now or now + interval
end
store({ '', packState() })
return { longestTtl, math.max(lastToken, quorumToken), dead >= WORTH_GOING_ON and 1 or 0 }
`,
);

/** Takes back the caller's `ttl` if it is the longest. Others that use it soon put it there again. */
export const LEAVE = script(
  OPENING,
  /* lua */ `
if longestTtl ~= ttl then return end
longestTtl, longestTtlUntil = 0, now
store({ '', packState() })
redis.pcall('PUBLISH', ARGV[4], '')
`,
);
