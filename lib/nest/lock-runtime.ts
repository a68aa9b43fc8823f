import { LockConfigError } from '../base/errors.js';
import { quote } from '../base/text.js';
import { Locker } from '../core/locker.js';
import type { CallSettings } from '../core/options.js';
import { showsAwaits } from '../core/reentry/await-chain.js';
import type { TransactionHook } from '../core/transactions/attempt.js';
import { Leadership } from '../patterns/leadership/leadership.js';
import { Once } from '../patterns/once/once.js';
import { removeAbandonedTicket } from '../patterns/reservations/removal.js';
import { Reservations } from '../patterns/reservations/reservations.js';
import { resolveStore } from '../stores/resolve-store.js';
import { followClients, type Host, watchDrivers } from './find-clients.js';
import { LockEvents } from './lock-events.js';
import {
  type DistributedLockOptions,
  parseModuleOptions,
  parseStoreOptions,
  type StoreOptions,
} from './module-options.js';
import { disconnectSignal } from './transports/http.js';

const NO_HOST: Host = { prototypes: new Set(), tokens: [], providers: () => [] };

const NO_AWAITS = `This runtime does not show who awaits whom, as Bun and Node with --frozen-intrinsics or --no-async-stack-traces do not. So a nested call on a held key waits for its own holder. Set reentrant: 'always' in the module's options, and start calls that are not awaited in locks.detached().`;

/** What the runtimes of one application have in common. */
interface Application extends Host {
  /** The module's own `store` has no name. */
  readonly stores: Map<string | undefined, LockRuntime>;
  readonly cancelOnDisconnect: boolean | undefined;
  readonly retryAfter: number | undefined;
  readonly transactions: TransactionHook | false | undefined;
  /** For tests, which need not repeat the application's `stores`: the module's own stands for them all. */
  anyNameServed?: boolean;
  draining?: Promise<unknown>;
}

/** The parts behind an application's locks on one store, from start-up to shutdown. */
export class LockRuntime {
  readonly leadership: Leadership;
  readonly once: Once;
  readonly reservations: Reservations;

  private constructor(
    readonly locker: Locker,
    readonly events: LockEvents,
    readonly application: Application,
  ) {
    this.leadership = new Leadership(locker, (key, error) => events.leaderFailed(key, error));
    this.once = new Once(locker);
    this.reservations = new Reservations(locker);
  }

  /** Opens every store, and resolves to the runtime of the module's own. */
  static async open(options: DistributedLockOptions, host = NO_HOST): Promise<LockRuntime> {
    const { store, stores, cancelOnDisconnect, retryAfter, transactions, ...defaults } =
      parseModuleOptions(options);
    const application: Application = {
      ...host,
      stores: new Map(),
      cancelOnDisconnect,
      retryAfter,
      transactions,
    };
    const mainStore = await resolveStore(store);
    const add = async (
      name: string | undefined,
      { store: own, ...overrides }: StoreOptions,
    ): Promise<LockRuntime> => {
      const events = new LockEvents(name);
      const surroundings = { events, transactions, checkBlockedKey: removeAbandonedTicket };
      const chosen = own === undefined ? mainStore : await resolveStore(own);
      const locker = await Locker.open(chosen, { ...defaults, ...overrides }, surroundings);
      const runtime = new LockRuntime(locker, events, application);
      application.stores.set(name, runtime);
      return runtime;
    };
    const main = await add(undefined, {});
    for (const [name, own] of Object.entries(stores ?? {})) {
      try {
        await add(name, parseStoreOptions(own));
      } catch (error) {
        await main.close();
        if (!(error instanceof LockConfigError)) throw error;
        throw new LockConfigError(`The lock store ${quote(name)}: ${error.message}`, error.cause);
      }
    }
    if (transactions !== false) await watchDrivers((message) => main.locker.warn(message));
    main.followProviders();
    if ((defaults.reentrant ?? true) === true && !(await showsAwaits()))
      main.locker.warn(NO_AWAITS);
    return main;
  }

  /** The runtime of a named store, or with no name that of the module's own. */
  use(name: string | undefined): LockRuntime {
    const { stores, anyNameServed } = this.application;
    const found = stores.get(name) ?? (anyNameServed ? stores.get(undefined) : undefined);
    if (found) return found;
    const names = [...stores.keys()].filter((known) => known !== undefined).map(quote);
    // The name is not repeated if it is a URL, which may hold a password.
    const asked = String(name).includes('://') ? 'by a URL' : quote(String(name));
    throw new LockConfigError(
      `No lock store is named ${asked}. ${names[0] ? `Use ${names.join(', ')}, or add` : 'Add'} it to the module's "stores".`,
    );
  }

  /** Follows the transactions of the database clients among the providers that there are so far. */
  followProviders(): void {
    const { application, locker } = this;
    if (application.transactions === false) return;
    followClients(application, (message) => locker.warn(message));
  }

  /** Makes a wait end also with `signal`, and where that is wanted when the HTTP client has gone. */
  cancellable(settings: CallSettings, onDisconnect?: boolean, signal?: AbortSignal): CallSettings {
    const gone =
      onDisconnect || this.application.cancelOnDisconnect
        ? disconnectSignal(onDisconnect)
        : undefined;
    if (!gone && !signal) return settings;
    const signals = [settings.signal, signal, gone].filter((given) => given !== undefined);
    return { ...settings, signal: signals[1] ? AbortSignal.any(signals) : signals[0] };
  }

  /** Lets the work in flight on every store finish, and hands over leaderships. */
  async drain(): Promise<void> {
    await (this.application.draining ??= Promise.all(
      this.all().flatMap(({ leadership, locker }) => [
        leadership.stop(locker.shutdownTimeout),
        locker.drain(),
      ]),
    ));
  }

  /** Closes every store. */
  async close(): Promise<void> {
    await this.drain();
    await Promise.all(this.all().map(({ locker }) => locker.close()));
    for (const { events } of this.all()) events.complete();
  }

  private all(): LockRuntime[] {
    return [...this.application.stores.values()];
  }
}
