import { inspect } from 'node:util';
import fc from 'fast-check';
import { describe, expect, it, vi } from 'vitest';
import { LockConfigError, LockKeyError, MemoryStore } from '../../lib/index.js';
import { quote } from '../../lib/base/text.js';
import { resolveStore } from '../../lib/stores/resolve-store.js';
import { parseStoreUrl } from '../../lib/stores/store-url.js';
import { openInstance } from '../support/instance.js';

describe('keys', () => {
  it.each<[any, RegExp]>([
    ['', /must not be empty/],
    [undefined, /must be a string, not undefined/],
    [42, /must be a string, not number/],
    [['a', null], /must be a string, not null/],
    [[], /at least one key/],
    ['€'.repeat(342), /at most 1024 bytes/],
    ['\ud800', /lone surrogate/],
    [Array.from({ length: 1001 }, (_, n) => `k${n}`), /at most 1000 keys/],
  ])('are refused before the body runs (%#)', async (keys, message) => {
    const locks = await openInstance(new MemoryStore());
    const call = locks.withLock(keys, () => expect.unreachable());
    await expect(call).rejects.toThrow(LockKeyError);
    await expect(call).rejects.toThrow(message);
  });

  it('count once when named twice', async () => {
    const locks = await openInstance(new MemoryStore());
    expect((await locks.acquire(['b', 'a', 'b'])).keys).toEqual(['b', 'a']);
  });

  it('cannot steer a terminal from a message', () => {
    expect(quote('a\n\u001b[2J\u009b\u202e')).toBe('"a\\n\\u001b[2J\\u009b\\u202e"');
  });
});

describe('options', () => {
  it.each<[any, RegExp]>([
    [{ wiat: 5 }, /Unknown lock option "wiat". Use wait, /],
    [{ wait: 'soon' }, /"wait" must be a time.*not "soon"/],
    [{ wait: NaN }, /"wait" must be/],
    [{ wait: 2 ** 31 }, /"wait" must be/],
    [{ limit: 1.5 }, /"limit" must be a whole number from 1 to 1000, not 1.5/],
    [{ mode: 'read' }, /'exclusive' or 'shared'/],
    [{ mode: 'shared', limit: 2 }, /contradict/],
    [5000, /must be one object, such as \{ wait: /],
  ])('of a call name the mistake in %j', async (options, message) => {
    const locks = await openInstance(new MemoryStore());
    expect(() => locks.settings(options)).toThrow(message);
  });

  it.each<[any, RegExp]>([
    [{ ttl: 10 }, /"ttl" must be a time .* from 100/],
    [{ namespace: 'a/b' }, /"namespace" must be up to 64 ASCII/],
  ])('of an application name the mistake in %j', async (options, message) => {
    await expect(openInstance(new MemoryStore(), options)).rejects.toThrow(message);
  });
});

describe('a store URL', () => {
  const parse = (url: string) => parseStoreUrl(url, ['redis']);

  it('is read in any letter case and with stray spaces', () => {
    expect(parse(' REDIS://Cache.Local:6380, [::1]/2/?a=b\n')).toMatchObject({
      scheme: 'redis',
      hosts: [{ host: 'cache.local', port: 6380 }, { host: '::1' }],
      path: '2',
    });
  });

  it.each(['Top@Secret/9x', 'ab+cd', 'a#b'])('takes the password %s in a parameter', (password) => {
    const { hosts, path, query } = parse(`redis://:a@b@h/main?db=1&sentinelPassword=${password}`);
    expect([hosts[0].host, path, query.get('sentinelPassword')]).toEqual(['h', 'main', password]);
  });

  it.each(['application_name=api@prod', 'a=1&sslrootcert=/node_modules/@corp/ca/root.pem'])(
    'does not take the "@" in ?%s for the one before the host',
    (parameters) => {
      const { hosts, password } = parse(`redis://u:pw@h:1/0?${parameters}`);
      expect([hosts[0].host, password]).toEqual(['h', 'pw']);
    },
  );

  it.each<[any, string]>([
    ['"redis://:secret@h"', 'Remove the quotes'],
    ['redis-cluster://:secret@h', 'starts with "redis-cluster://"'],
    ['jdbc:mysql://u:secret@h', 'starts with "jdbc:mysql://"'],
    [new URL('redis://:secret@h'), 'must be a URL string'],
  ])('such as %s is refused with the cause', async (url, cause) => {
    const error = await resolveStore(url).catch((error) => error);
    expect(error.message).toContain(cause);
    expect(inspect(error)).not.toContain('secret');
  });

  it('takes any password, escaped or as typed', () => {
    const property = fc.property(fc.string({ minLength: 1 }), (password) => {
      expect(parse(`redis://u:${encodeURIComponent(password)}@h`).password).toBe(password);
      fc.pre(!/%[0-9a-f]{2}/i.test(password));
      expect(parse(`redis://:${password}@h:1/0`)).toMatchObject({
        password,
        hosts: [{ host: 'h' }],
      });
    });
    fc.assert(property, { seed: 3, numRuns: 500 });
  });

  it.each([
    'redis://:secret@',
    'redis://u:secret@h:99999',
    'redis://u:secret',
    'redis:/:secret@h',
    'reddis://:secret@h',
    'u:secret@h',
  ])('that is malformed (%s) is refused without showing the password', async (url) => {
    const error = await resolveStore(url).catch((error) => error);
    expect(error).toBeInstanceOf(LockConfigError);
    expect(inspect(error)).not.toContain('secret');
  });

  it('comes from the environment, and is never assumed', async () => {
    vi.stubEnv('DISTRIBUTED_LOCK_URL', 'memory://');
    expect(await resolveStore(undefined)).toBeInstanceOf(MemoryStore);
    vi.stubEnv('DISTRIBUTED_LOCK_URL', undefined);
    await expect(resolveStore(undefined)).rejects.toThrow(
      /No lock store is set.*redis:\/\/.*memory:/,
    );
    vi.unstubAllEnvs();
  });
});
