import { LockStoreError } from '../../base/errors.js';
import { now } from '../../base/time.js';
import type { ReservationStatus, ReservationStore, Ticket } from '../../core/store/contract.js';
import { describePause } from '../../core/store/pause.js';
import { EXTEND, SHORTEN } from './lua/reservations.js';
import { decodeAnswer, decodeNumber, decodePause, type WireNumber } from './lua/wire.js';
import type { Shards } from './shards/shards.js';

export class RedisReservations implements ReservationStore {
  constructor(private readonly shards: Shards) {}

  async extend({ key, id }: Ticket, duration: number): Promise<ReservationStatus> {
    const args = [key, id, String(Math.ceil(duration))];
    const shard = this.shards.of(key);
    shard.epoch.usedAt = now();
    const [answer, ...rest] = await shard.run<WireNumber[]>(EXTEND, args, true);
    const status = decodeAnswer(answer, 0);
    if (status.state === 'paused') throw new LockStoreError(describePause(decodePause(...rest)));
    if (status.state !== 'granted') return { state: status.state as 'revoked' | 'gone' };
    return { ...status, ends: decodeNumber(rest[0]), now: decodeNumber(rest[1]) };
  }

  async shorten({ key, id }: Ticket, from: number, to: number): Promise<boolean> {
    const args = [key, id, String(from), String(to)];
    return decodeNumber(await this.shards.of(key).run<WireNumber>(SHORTEN, args, true)) === 1;
  }
}
