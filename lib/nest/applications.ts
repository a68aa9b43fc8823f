import { AsyncLocalStorage } from 'node:async_hooks';
import { Inject, Optional } from '@nestjs/common';
import { LockConfigError } from '../base/errors.js';
import { within } from '../base/time.js';
import type { Host } from './find-clients.js';
import { LockRuntime } from './lock-runtime.js';
import type { DistributedLockOptions } from './module-options.js';

const START_UP_TIMEOUT = 30_000;

/** Background work inherits the async context that locks are opened in, which may be a request's. */
const withoutCaller = AsyncLocalStorage.snapshot();

/**
 * What Nest injects into a class with locked methods. It is filled in later and depends on nothing,
 * or a class that `forRootAsync` injects would make a cycle, on which Nest hangs without a word.
 */
export class ApplicationLocks {
  runtime: LockRuntime | undefined;
  private onOpen!: (runtime: LockRuntime) => void;
  private readonly opening = new Promise<LockRuntime>((resolve) => (this.onOpen = resolve));

  open(runtime: LockRuntime): void {
    this.onOpen((this.runtime = runtime));
  }

  /** For a call that another provider makes during start-up. */
  whenOpen(method: string): Promise<LockRuntime> {
    return within(START_UP_TIMEOUT, this.opening).catch(() => {
      throw new LockConfigError(
        `${method} was called before DistributedLockModule had its options. Nothing that forRootAsync() waits for can take a lock.`,
      );
    });
  }
}

/** When the module is missing, Nest fails to start and prints this description. */
const LOCKS = Symbol(
  'locks: add DistributedLockModule.forRoot() to the root module, or LockTestingModule to a testing module',
);

/** The prototypes whose objects Nest refuses to make without the module. */
const needingModule: object[] = [];

/** The applications running in this process. */
const running = new Set<LockRuntime>();
const owners = new WeakMap<object, LockRuntime>();
let standIn: LockRuntime | undefined;

/** Has Nest give the objects of a class their application's locks. */
export function injectLocks(prototype: object): void {
  Inject(ApplicationLocks)(prototype, LOCKS);
  if (standIn) Optional()(prototype, LOCKS);
  else needingModule.push(prototype);
}

/** Opens every store, and resolves to the runtime of the module's own. Decorators use it from then on. */
export async function openApplication(
  options: DistributedLockOptions,
  host?: Host,
): Promise<LockRuntime> {
  const runtime = await withoutCaller(() => LockRuntime.open(options, host));
  running.add(runtime);
  return runtime;
}

export async function closeApplication(runtime: LockRuntime): Promise<void> {
  await runtime.close();
  // Its providers stay its own and are refused, rather than drifting to another app's store.
  claimProviders(runtime);
  running.delete(runtime);
  if (standIn === runtime) standIn = undefined;
}

/** In unit tests, serves the objects that belong to no application, or to one with no locks. */
export function setStandIn(runtime: LockRuntime): void {
  standIn = runtime;
  for (const prototype of needingModule.splice(0)) Optional()(prototype, LOCKS);
}

/** The application of an object whose method is called. During start-up, that may take time. */
export function applicationOf(instance: unknown, method: string): LockRuntime | Promise<unknown> {
  const locks = (instance as Record<symbol, unknown> | undefined)?.[LOCKS];
  if (locks instanceof ApplicationLocks) return locks.runtime ?? locks.whenOpen(method);
  return findApplication(instance as object, method);
}

/** For an object that Nest did not construct, such as a factory's product. */
function findApplication(instance: object, method: string): LockRuntime {
  const known = owners.get(instance);
  if (known && running.has(known)) return known;
  if (known || standIn || running.size > 1) {
    for (const runtime of running) claimProviders(runtime);
  }
  const [only, another] = running;
  const found = owners.get(instance) ?? standIn ?? (another ? undefined : only);
  if (found) return found;
  throw new LockConfigError(
    another
      ? `${method} cannot tell which of this process's applications its object belongs to. Make its class a provider.`
      : `${method} needs a running application that imports DistributedLockModule.forRoot(). A constructor is too early: call it from onModuleInit(). In a unit test, call useTestLocks() from "nestjs-distributed-lock/testing".`,
  );
}

function claimProviders(runtime: LockRuntime): void {
  for (const provider of runtime.application.providers()) {
    if (Object(provider) !== provider) continue;
    const owner = owners.get(provider as object);
    if (!owner || !running.has(owner)) owners.set(provider as object, runtime);
  }
}
