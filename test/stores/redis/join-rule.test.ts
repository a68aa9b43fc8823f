import { expect, it } from 'vitest';
import {
  decideJoin,
  type FoundState,
  type JoinDecision,
  type Joiner,
} from '../../../lib/stores/redis/failover/join-rule.js';

const [NOW, TTL, EXTRA] = [100_000, 10_000, 700];

const INTACT: FoundState = {
  epoch: 'one',
  marker: 'server',
  time: NOW,
  failovers: 0,
  start: 50_000,
  longestTtl: 0,
};
const EMPTY = { epoch: '', marker: '', start: 0 };

const NEW: Joiner = {
  epoch: '',
  start: 0,
  longestTtl: 0,
  deferredPause: 0,
  ttl: TTL,
  inUse: false,
  failovers: 0,
  checked: true,
  promoted: false,
  signs: { identity: 'server', uptime: 60_000 },
  age: 0,
  extraPause: () => EXTRA,
};
const BUSY = { epoch: 'one', start: 50_000, longestTtl: TTL, inUse: true };
const IDLE = { ...BUSY, longestTtl: 2000, inUse: false };
const YOUNG = { identity: 'server', uptime: 3000 };

const JOINS: JoinDecision = { begins: false, pausedUntil: 0, reason: 'wipe', deferredPause: 0 };
const FAILOVER = { begins: true, reason: 'failover', pausedUntil: NOW + TTL + EXTRA } as const;

it.each<[string, Partial<FoundState>, Partial<Joiner>, Partial<JoinDecision>]>([
  ['joins an intact epoch with no pause', {}, {}, {}],
  ['joins its own epoch again with no pause', {}, BUSY, {}],
  ['begins the first epoch of an old server with no pause', EMPTY, {}, { begins: true }],
  [
    'waits out the rest of a lease on a young server',
    EMPTY,
    { signs: YOUNG },
    { begins: true, reason: 'restart', pausedUntil: NOW + TTL - 3000 },
  ],
  [
    'takes the word that a young server held no locks',
    EMPTY,
    { signs: { ...YOUNG, throwaway: true } },
    { begins: true },
  ],
  [
    'pauses for a whole lease where the hash may have been evicted',
    EMPTY,
    { signs: { ...NEW.signs, mayEvict: true } },
    { begins: true, reason: 'eviction', pausedUntil: NOW + TTL },
  ],
  [
    'pauses when a hash that it knew has gone',
    EMPTY,
    BUSY,
    { begins: true, pausedUntil: NOW + TTL },
  ],
  [
    'counts a pause from the latest moment at which the signs may have been read',
    EMPTY,
    { ...BUSY, age: 4.5 },
    { begins: true, pausedUntil: NOW + TTL + 5 },
  ],
  ['pauses when the state names another server', { marker: 'other' }, {}, FAILOVER],
  ['ignores that name where servers cannot be told apart', { marker: 'x' }, { checked: false }, {}],
  ['pauses on a promoted replica that has no hash', EMPTY, { promoted: true }, FAILOVER],
  ['pauses on a master that has missed a failover', {}, { failovers: 1 }, FAILOVER],
  ['pauses on a master with an older epoch', { epoch: 'zero', start: 1 }, BUSY, FAILOVER],
  [
    'covers a longer lease that the state names',
    { marker: 'other', longestTtl: 30_000 },
    {},
    { ...FAILOVER, pausedUntil: NOW + 30_000 + EXTRA },
  ],
  [
    'covers a longer lease that it has heard of',
    EMPTY,
    { ...BUSY, longestTtl: 30_000 },
    { begins: true, pausedUntil: NOW + 30_000 },
  ],
  [
    "covers its leases from the start of another instance's new epoch",
    { epoch: 'two', start: NOW - 1000 },
    BUSY,
    { pausedUntil: NOW - 1000 + TTL },
  ],
  [
    'puts off the pause for its own ttl while it is idle',
    EMPTY,
    IDLE,
    { begins: true, pausedUntil: NOW + 2000, deferredPause: NOW + TTL },
  ],
  [
    'puts nothing off if it has heard of no ttl',
    EMPTY,
    { ...IDLE, longestTtl: 0 },
    { begins: true, pausedUntil: NOW + TTL },
  ],
  ['keeps a pause put off while idle', {}, { ...IDLE, deferredPause: NOW }, { deferredPause: NOW }],
  ['makes up that pause before a lock', {}, { ...BUSY, deferredPause: NOW }, { pausedUntil: NOW }],
])('an instance %s', (_, found, joiner, decision) => {
  const decided = decideJoin({ ...INTACT, ...found }, { ...NEW, ...joiner });
  expect(decided).toEqual({ ...JOINS, ...decision });
});
