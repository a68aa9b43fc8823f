import { afterEach, expect, it, vi } from 'vitest';
import { hasHistory } from './released.js';

const UNKNOWN_COMMIT = '0000000';

afterEach(() => vi.unstubAllEnvs());

it('lets a checkout without the release skip its tests', () => {
  vi.stubEnv('CI', '');
  expect(hasHistory(UNKNOWN_COMMIT)).toBe(false);
});

it('fails in CI, where a skip would go unseen', () => {
  vi.stubEnv('CI', 'true');
  expect(() => hasHistory(UNKNOWN_COMMIT)).toThrow('git fetch --unshallow');
});
