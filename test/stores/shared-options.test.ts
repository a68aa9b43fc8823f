import { expect, it } from 'vitest';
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
