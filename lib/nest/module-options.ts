import type { FactoryProvider, ModuleMetadata, Type } from '@nestjs/common';
import * as v from 'valibot';
import { LockConfigError } from '../base/errors.js';
import { oneOf, parseOptions } from '../base/parse-options.js';
import { lockerOptions, type LockerOptions } from '../core/options.js';
import type { LockStore } from '../core/store/contract.js';
import type { TransactionHook } from '../core/transactions/attempt.js';
import { httpOptions, type HttpOptions } from './transports/http.js';

/** The injection token of the module's options, for `overrideProvider` in end-to-end tests. */
export const DISTRIBUTED_LOCK_OPTIONS = Symbol('DISTRIBUTED_LOCK_OPTIONS');

/** A store, and the options for the locks on it. */
export interface StoreOptions extends LockerOptions {
  /** A URL such as `redis://host:6379`, or a store object. Default: `DISTRIBUTED_LOCK_URL`. */
  store?: string | LockStore | undefined;
}

/** Options for `DistributedLockModule.forRoot` and `createLocks`. */
export interface DistributedLockOptions extends StoreOptions, HttpOptions {
  /**
   * More stores, for the decorators' `store` option and `locks.use(name)`. What one leaves out, it
   * takes from the options around it.
   */
  stores?: Record<string, StoreOptions> | undefined;
  /**
   * A lock is kept until the caller's database transaction ends. `false` turns that off. A function
   * finds transactions besides those of the known libraries and of `locks.follow`.
   */
  transactions?: TransactionHook | boolean | undefined;
}

/** A provider that makes the options, for `useClass` and `useExisting`. */
export interface DistributedLockOptionsFactory {
  /** Called once, at start-up. */
  createDistributedLockOptions(): DistributedLockOptions | Promise<DistributedLockOptions>;
}

/** Options for `DistributedLockModule.forRootAsync`. Give one of the three `use…` properties. */
export interface DistributedLockAsyncOptions extends Pick<ModuleMetadata, 'imports'> {
  /** Returns the options, or a promise of them. */
  useFactory?: FactoryProvider<DistributedLockOptions>['useFactory'];
  /** The providers that `useFactory` takes. */
  inject?: FactoryProvider['inject'];
  /** A factory class for this module to instantiate. */
  useClass?: Type<DistributedLockOptionsFactory>;
  /** A factory that one of `imports` exports. */
  useExisting?: Type<DistributedLockOptionsFactory>;
}

/** `store` is left to `resolveStore`, whose errors never repeat a URL. */
const storeOptions = v.strictObject({
  store: v.optional(v.custom<string | LockStore>(() => true)),
  ...lockerOptions.entries,
});

const moduleOptions = v.strictObject({
  ...storeOptions.entries,
  ...httpOptions,
  stores: v.optional(v.custom<Record<string, StoreOptions>>(() => true)),
  transactions: v.optional(
    v.union(
      [
        v.custom<TransactionHook>((hook) => typeof hook === 'function'),
        v.pipe(
          oneOf(true, false),
          v.transform((on) => (on ? undefined : false)),
        ),
      ],
      'a function that finds the open transaction, true or false',
    ),
  ),
});

export function parseModuleOptions(
  options: DistributedLockOptions,
): v.InferOutput<typeof moduleOptions> {
  const parsed = parseOptions(moduleOptions, options);
  const { stores = {} } = parsed;
  if (Object(stores) === stores && !Array.isArray(stores)) return parsed;
  throw new LockConfigError(
    'The lock option "stores" must be an object of names, such as { jobs: { store, ttl } }.',
  );
}

/** Checks a named store's options, and gives only those that it sets itself. */
export function parseStoreOptions(options: StoreOptions): StoreOptions {
  parseOptions(storeOptions, options);
  // An unset variable must not quietly put these locks on another store than other instances use.
  if ('store' in options && (options.store ?? '') === '') {
    throw new LockConfigError(`Its "store" has no value. Give a URL, or leave the option out.`);
  }
  return Object.fromEntries(Object.entries(options).filter(([, value]) => value !== undefined));
}
