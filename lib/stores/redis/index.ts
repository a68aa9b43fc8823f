export type { RedisClient, SafetyOptions as RedisSafetyOptions } from '../shared-options.js';
export { RedisStore, type RedisStoreOptions } from './redis.store.js';
export { RedisQuorumStore, type RedisQuorumStoreOptions } from './quorum/quorum.store.js';
