import { script } from './script.js';

// A record is a string of its own: its end, its version and its value, with spaces between.

/** Gives `now`. */
const NOW = /* lua */ `
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
`;

/**
 * Takes the expected version, the new one, the value and the time to keep, for each key. Redis
 * expires the records, unless one more key follows: a sorted set in which to note their ends.
 */
export const WRITE_RECORDS = script(
  NOW,
  /* lua */ `
local made, count = {}, #ARGV / 4
local ends = KEYS[count + 1]
for index = 1, count do
  local key = KEYS[index]
  local expected, version, value, keep = unpack(ARGV, index * 4 - 3, index * 4)
  local record = redis.call('MGET', key)[1]
  local expires, found = string.match(record or '0  ', '^(%d+) ([^ ]*) ')
  if tonumber(expires) <= now then found = '' end
  local repeated = found == (keep == '0' and '' or version)
  made[index] = (repeated or found == expected) and 1 or 0
  if found == expected and keep == '0' then
    if ends then redis.call('ZREM', ends, key) end
    redis.call('DEL', key)
  elseif found == expected then
    expires = string.format('%.0f', now + keep)
    record = expires .. ' ' .. version .. ' ' .. value
    if ends then
      redis.call('ZADD', ends, expires, key)
      redis.call('SET', key, record)
    else
      redis.call('SET', key, record, 'PX', keep)
    end
  elseif repeated and found ~= '' then
    -- Replicas only confirm what was written on the connection that asks them.
    redis.call('SET', key, record, 'KEEPTTL')
  end
end
return made
`,
);

/** Deletes some of the records that the sorted set lists as expired, and says if more may be. */
export const SWEEP_RECORDS = script(
  NOW,
  /* lua */ `
local PAGE = 100
local due = redis.call('ZRANGEBYSCORE', KEYS[1], 0, now, 'LIMIT', 0, PAGE)
for _, key in ipairs(due) do
  -- An instance that saw another policy may have written it since.
  if tonumber(string.match(redis.call('MGET', key)[1] or '0', '^%d+')) <= now then redis.call('DEL', key) end
  redis.call('ZREM', KEYS[1], key)
end
return #due == PAGE and 1 or 0
`,
);
