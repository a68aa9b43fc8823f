export {
  LockBusyError,
  LockConfigError,
  LockError,
  LockKeyError,
  LockLostError,
  LockStoreError,
  type LossReason,
} from './core/errors.js';
export type { LockCallEvent, LockEvent } from './core/events.js';
export type { LockHandle } from './core/handle.js';
export type { LockInfo, TicketInfo } from './core/inspection.js';
export type { LockKeys } from './core/keys.js';
export type { Campaign } from './core/election.js';
export type { LockOptions } from './core/options.js';
export type {
  KeyRecord,
  LockStore,
  StoreConnection,
  StoreContext,
  Ticket,
  TicketRecord,
  TicketRequest,
  TicketStatus,
} from './core/store.js';
export { DistributedLockModule } from './nest/distributed-lock.module.js';
export { LeaderOnly } from './nest/leader-only.decorator.js';
export { LockInterceptor } from './nest/lock.interceptor.js';
export { LockService } from './nest/lock.service.js';
export { Locked, type LockedOptions } from './nest/locked.decorator.js';
export {
  DISTRIBUTED_LOCK_OPTIONS,
  type DistributedLockAsyncOptions,
  type DistributedLockOptions,
  type DistributedLockOptionsFactory,
} from './nest/module-options.js';
export type { AsyncMethodDecorator } from './nest/wrap-method.js';
export { MemoryStore } from './stores/memory/memory.store.js';
