import { expect, it } from 'vitest';
import { RedisQuorumStore, RedisStore } from '../../lib/stores/redis/index.js';
import { parseSafety } from '../../lib/stores/shared-options.js';

it('keeps every check unless told otherwise', () => {
  expect(parseSafety({}, new URLSearchParams())).toEqual({ throwaway: false, checked: true });
});

it.each([
  [true, [true, 1, '1', 'true', 'TRUE', ' True ']],
  [false, [false, 0, '0', 'false', 'FALSE']],
])('reads throwaway as %s however people type that', (meant, spellings) => {
  for (const throwaway of spellings) expect(parseSafety({ throwaway }).throwaway).toBe(meant);
});

it('lets an option override the URL', () => {
  const query = new URLSearchParams('throwaway=1&failover=Unchecked');
  expect(parseSafety({}, query)).toEqual({ throwaway: true, checked: false });
  const given = { throwaway: false, failover: 'checked' };
  expect(parseSafety(given, query)).toEqual({ throwaway: false, checked: true });
});

it.each([
  [{ throwaway: 'maybe' }, /"throwaway" must be true or false, not "maybe"/],
  [{ throwaway: {} }, /"throwaway" must be true or false/],
  [{ failover: false }, /"failover" must be 'checked' or 'unchecked'/],
])('refuses %j', (given, message) => {
  expect(() => parseSafety(given)).toThrow(message);
});

const url = 'redis://:s3cret@127.0.0.1';

it.each([
  [RedisStore, { url, throwawy: true }, /Unknown lock option "throwawy"/],
  [RedisStore, { url: new URL(url) }, /either \{ url \} or \{ client \}/],
  [RedisStore, { client: url }, /must be an ioredis/],
  [RedisStore, url, /must be one object/],
  [RedisQuorumStore, { urls: [url, url, url], throwawy: true }, /Unknown lock option "throwawy"/],
  [RedisQuorumStore, { urls: url }, /must be arrays/],
])(
  'says what is wrong with the options %# of a Redis store, and shows no password',
  (Store, options, message) => {
    expect(() => new Store(options as never)).toThrow(message);
    expect(() => new Store(options as never)).not.toThrow(/s3cret/);
  },
);
