import { LockStoreError } from '../../../base/errors.js';
import type { ReservationStatus, ReservationStore, Ticket } from '../../../core/store/contract.js';
import { describePause } from '../../../core/store/pause.js';
import type { Marker } from '../table/marker.js';
import type { Change } from './edit.js';

/** A reservation is a ticket with a long lease, which nobody has to renew. */
export class SqlReservations implements ReservationStore {
  constructor(
    /** Edits a key's queue once, and resolves to what `change` said of the draft that was saved. */
    private readonly edit: <T>(key: string, change: Change<T>) => Promise<T>,
    private readonly marker: Marker,
  ) {}

  async extend({ id, key }: Ticket, duration: number): Promise<ReservationStatus> {
    const status = await this.edit(key, (draft): ReservationStatus | undefined => {
      const ticket = draft.find(id);
      if (ticket?.state === 'revoked') return { state: 'revoked' };
      if (ticket?.state !== 'granted') return { state: 'gone' };
      // A replica may have missed its release, and the grant to a holder who is still at work.
      if (this.marker.pause) return undefined;
      const ends = Math.max(ticket.expires, draft.time + duration) + 1;
      draft.reserve(ticket, ends);
      return { state: 'granted', token: ticket.token, ends, now: draft.time };
    });
    if (status) return status;
    const { pause } = this.marker;
    if (pause) throw new LockStoreError(describePause(pause));
    return this.extend({ id, key, limit: 1 }, duration);
  }

  shorten(wanted: Ticket, from: number, to: number): Promise<boolean> {
    return this.edit(wanted.key, (draft) => {
      const ticket = draft.find(wanted.id);
      if (!ticket?.reserved || ticket.expires !== from) return false;
      if (to > draft.time) draft.reserve(ticket, Math.min(from, to));
      else draft.remove(ticket);
      return true;
    });
  }
}
