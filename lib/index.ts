export {
  LockBusyError,
  LockConfigError,
  LockDeadlockError,
  LockKeyError,
  LockLostError,
  LockMismatchError,
  LockStoreError,
  type LossReason,
} from './base/errors.js';
export type { DeadlockStep, LockHolder, LockUse } from './base/busy-error.js';
export { LockError } from './base/lock-error.js';
export type { LockCallEvent, LockEvent } from './core/events.js';
export type { LockHandle } from './core/acquire/lock.js';
export type { LockInfo, TicketInfo } from './core/diagnosis/inspection.js';
export type { LockKeys } from './core/keys.js';
export type { Campaign } from './patterns/leadership/leadership.js';
export type { LockOptions } from './core/options.js';
export type {
  KeyRecord,
  LockStore,
  ReservationStatus,
  ReservationStore,
  StoreConnection,
  StoreContext,
  Ticket,
  TicketRecord,
  TicketRequest,
  TicketStatus,
} from './core/store/contract.js';
export type { Pause, PauseReason } from './core/store/pause.js';
export type { RecordChange, RecordStore, StoredRecord } from './core/store/records.js';
export type { OpenTransaction, TransactionHook } from './core/transactions/attempt.js';
export type { Duration } from './base/parse-options.js';
export { createLocks, type StandaloneLocks } from './nest/create-locks.js';
export type {
  AsyncMethodDecorator,
  DecoratorOptions,
  WaitingOptions,
} from './nest/decorators/options.js';
export { DistributedLockModule } from './nest/distributed-lock.module.js';
export { LeaderOnly } from './nest/decorators/leader-only.decorator.js';
export { LockInterceptor } from './nest/transports/lock.interceptor.js';
export { LockService } from './nest/lock.service.js';
export { Locked, type LockedOptions } from './nest/decorators/locked.decorator.js';
export {
  DISTRIBUTED_LOCK_OPTIONS,
  type DistributedLockAsyncOptions,
  type DistributedLockOptions,
  type DistributedLockOptionsFactory,
  type StoreOptions,
} from './nest/module-options.js';
export { MemoryStore } from './stores/memory/memory.store.js';
export { LockedBatch, type LockedBatchOptions } from './nest/decorators/locked-batch.decorator.js';
export {
  type CronOnceOptions,
  Once,
  type OnceDecoratorOptions,
} from './nest/decorators/once.decorator.js';
export type { CronNameOptions } from './nest/cron/cron-scheduler.js';
export type { OnceOptions } from './patterns/once/once.js';
export type { Reservation } from './patterns/reservations/reservation.js';
export type { ReserveOptions } from './patterns/reservations/reservations.js';
export type { PerItemKeys } from './nest/keys/method-keys.js';
