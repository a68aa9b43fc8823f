import { type Clock, systemClock } from '../../base/clock.js';
import type { LockStore, StoreConnection, StoreContext } from '../../core/store/contract.js';
import { LARGE_VALUE_BYTES } from '../../core/store/records.js';
import { MemoryNamespace } from './memory-namespace.js';

const ANSWERS_PER_TICK = 32;

/**
 * Keeps locks in this process, for tests and for apps that run as a single instance. Applications
 * that are given the same object exclude each other.
 */
export class MemoryStore implements LockStore {
  private readonly namespaces = new Map<string, MemoryNamespace>();
  private readonly origin: number;
  private answers = 0;

  /** @param clock Replaces the system's clock, so that a test can move time on. */
  constructor(private readonly clock: Clock = systemClock) {
    this.origin = clock.date() - clock.now();
  }

  async connect(context: StoreContext): Promise<StoreConnection> {
    const data = this.namespaces.get(context.namespace) ?? new MemoryNamespace(this.time);
    this.namespaces.set(context.namespace, data);
    data.owners.set(context.owner, context);
    return {
      send: async (requests) =>
        this.answer(requests.map((request) => data.apply(request, context.ttl))),
      records: {
        maxValueBytes: LARGE_VALUE_BYTES,
        read: async (names) => this.answer(names.map((name) => data.readRecord(name))),
        write: async (changes) => this.answer(changes.map((change) => data.writeRecord(change))),
      },
      reservations: {
        extend: async (ticket, duration) => data.extend(ticket, duration),
        shorten: async (ticket, from, to) => data.shorten(ticket, from, to),
      },
      prolong: (key, ticketId, duration) => data.prolong(key, ticketId, duration),
      revoke: async (key) => data.revoke(key),
      inspect: async (key) => data.read(key).tickets,
      async *list(prefix) {
        yield data.list(prefix);
      },
      ping: async () => {},
      close: async () => void data.owners.delete(context.owner),
    };
  }

  /** Milliseconds since 1970, on a clock that never steps. */
  private readonly time = (): number => this.origin + this.clock.now();

  /** Always answered at once, a loop of calls would never let a timer, socket or signal in. */
  private answer<T>(answer: T): T | Promise<T> {
    if (this.answers === 0) this.clock.setImmediate(() => (this.answers = 0));
    if (++this.answers <= ANSWERS_PER_TICK) return answer;
    return new Promise((resolve) => this.clock.setImmediate(() => resolve(answer)));
  }
}
