import type { Surroundings } from '../../lib/core/locker.js';
import type { LockerOptions } from '../../lib/core/options.js';
import type { LockStore, StoreConnection, TicketStatus } from '../../lib/core/store/contract.js';
import { TTL } from './keys.js';

type Send = StoreConnection['send'];

/** What a defect changes in a worker. */
export interface Breakage {
  readonly store?: (store: LockStore) => LockStore;
  readonly options?: LockerOptions;
  readonly surroundings?: Surroundings;
}

/** Ways to break the library, which show that the fault test notices. */
export const DEFECTS = {
  /** Lets everyone in, with one token. */
  'no-exclusion': altering(({ state }) => {
    return state === 'waiting' || state === 'granted' ? granted(1) : undefined;
  }),
  /** Is right until Redis loses its data, and then grants every ticket that it should pause. */
  'no-pause': altering(({ state }) => {
    return state === 'paused' ? granted(Date.now() * 1000) : undefined;
  }),
  /** Renews a ticket for ever in place of removing it. */
  'no-release': wrapping((send) => async (requests) => {
    const kept = requests.map(({ ticket }) => ({ action: 'queue' as const, ticket }));
    if (requests.every(({ action }) => action !== 'remove')) return send(requests);
    await send(kept);
    // The core tries a failed request again, which renews the ticket again.
    throw new Error('not removed');
  }),
  /** Lets in every call that has a holder's async context, whether or not the holder waits. */
  'always-enter': { options: { reentrant: 'always' } },
  /** Renews nothing while the event loop is blocked. */
  'no-thread': { options: { maxStall: 0 } },
  /** Releases a lock before the commit of the transaction that it was taken in. */
  'early-release': { surroundings: { transactions: undefined } },
  /** Keeps results, and reservations, for a tenth of their time. */
  'short-memory': changing(({ records, reservations }) => {
    const [write, extend] = [records!.write.bind(records), reservations!.extend.bind(reservations)];
    const tenth = (time: number) => Math.ceil(time / 10);
    records!.write = (changes) => write(changes.map((one) => ({ ...one, keep: tenth(one.keep) })));
    reservations!.extend = (ticket, time) => extend(ticket, time === TTL ? time : tenth(time));
  }),
} satisfies Record<string, Breakage>;

export type Defect = keyof typeof DEFECTS;

function granted(token: number): TicketStatus {
  return { state: 'granted', token };
}

function altering(change: (status: TicketStatus) => TicketStatus | undefined) {
  return wrapping((send) => async (requests) => {
    return (await send(requests)).map((status) => change(status) ?? status);
  });
}

function wrapping(wrap: (send: Send) => Send) {
  return changing((connection) => void (connection.send = wrap(connection.send.bind(connection))));
}

function changing(change: (connection: StoreConnection) => void): Breakage {
  return {
    store: (store) => ({
      async connect(context) {
        const connection = await store.connect(context);
        change(connection);
        return connection;
      },
    }),
  };
}
