import { systemClock } from '../../base/clock.js';
import { LockStoreError } from '../../base/errors.js';
import { RequestBatcher } from '../../base/request-batcher.js';
import { now } from '../../base/time.js';
import type { ReservationStatus, ReservationStore, Ticket } from '../../core/store/contract.js';
import { describePause } from '../../core/store/pause.js';
import { MOVE_ENDS } from './lua/reservations.js';
import { decodeAnswer, decodeNumber, decodePause, type WireNumber } from './lua/wire.js';
import type { Shards } from './shards/shard.js';

export class RedisReservations implements ReservationStore {
  /** For each shard. A request is its arguments to the script. */
  private readonly batchers: RequestBatcher<string[], WireNumber[]>[];

  constructor(private readonly shards: Shards) {
    this.batchers = shards.all.map(
      (shard) =>
        new RequestBatcher(systemClock, {
          send: (requests) => shard.run(MOVE_ENDS, requests.flat(), true),
          concurrency: Infinity,
        }),
    );
  }

  async extend({ key, id }: Ticket, duration: number): Promise<ReservationStatus> {
    this.shards.of(key).epoch.usedAt = now();
    const [answer, ...rest] = await this.ask(key, id, String(Math.ceil(duration)), '');
    const status = decodeAnswer(answer, 0);
    if (status.state === 'paused') throw new LockStoreError(describePause(decodePause(...rest)));
    if (status.state !== 'granted') return { state: status.state as 'revoked' | 'gone' };
    return { ...status, ends: decodeNumber(rest[0]), now: decodeNumber(rest[1]) };
  }

  async shorten({ key, id }: Ticket, from: number, to: number): Promise<boolean> {
    const [answer] = await this.ask(key, id, String(from), String(to));
    return decodeNumber(answer) === 1;
  }

  private ask(key: string, ...rest: string[]): Promise<WireNumber[]> {
    return this.batchers[this.shards.indexOf(key)]!.ask([key, ...rest]);
  }
}
