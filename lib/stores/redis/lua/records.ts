import { script } from './script.js';

// A record is a string of its own: its end, its version and its value, with spaces between.

/** Gives `now`. */
const NOW = /* lua */ `
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
`;

/**
 * Takes the expected version, the record without its end, and the time to keep, for each key. Redis
 * expires the records, unless one more key follows: a sorted set in which to note their ends. Returns
 * a 1 or a 0 for each.
 */
export const WRITE_RECORDS = script(
  NOW,
  /* lua */ `
local made, count = {}, #ARGV / 3
local records, ends = redis.call('MGET', unpack(KEYS, 1, count)), KEYS[count + 1]
-- Writing a number out is slow, and most changes of a batch have the same time to keep.
local lastKeep, expires
for index = 1, count do
  local key, record, found = KEYS[index], records[index], ''
  local expected, content, keep = ARGV[index * 3 - 2], ARGV[index * 3 - 1], ARGV[index * 3]
  if record then
    local foundEnd, version = string.match(record, '^(%d+) ([^ ]*) ')
    if tonumber(foundEnd) > now then found = version end
  end
  made[index] = '1'
  if found == expected and keep == '0' then
    if ends then redis.call('ZREM', ends, key) end
    redis.call('DEL', key)
  elseif found == expected then
    if keep ~= lastKeep then lastKeep, expires = keep, string.format('%.0f', now + keep) end
    if ends then
      redis.call('ZADD', ends, expires, key)
      redis.call('SET', key, expires .. content)
    else
      redis.call('SET', key, expires .. content, 'PX', keep)
    end
  elseif found ~= (keep == '0' and '' or string.match(content, '^ ([^ ]*)')) then
    made[index] = '0'
  elseif found ~= '' then
    -- A repeat. Replicas only confirm what was written on the connection that asks them.
    redis.call('SET', key, record, 'KEEPTTL')
  end
end
return table.concat(made)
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
