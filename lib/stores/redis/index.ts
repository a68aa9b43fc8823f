export { type RedisClient, RedisStore, type RedisStoreOptions } from './redis.store.js';
export { RedisQuorumStore, type RedisQuorumStoreOptions } from './quorum/quorum.store.js';
