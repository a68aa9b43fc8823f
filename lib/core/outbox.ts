import { type LockStoreError, toStoreError } from './errors.js';
import type { StoreConnection, TicketRequest, TicketStatus } from './store.js';
import { backoff, clearTimeout, now, setImmediate, setTimeout, within } from './time.js';

/** A ticket with something to tell the store. It has one request under way at most. */
export interface Sender {
  /** What to send now, if there still is something. */
  nextRequest(): TicketRequest | undefined;
  answered(status: TicketStatus, sentAt: number): void;
  /** Its request failed, or is held up behind one that did. It has to post again. */
  failed(error: LockStoreError): void;
}

export interface OutboxOptions {
  readonly connection: StoreConnection;
  readonly timeout: number;
  readonly longestPause: number;
  /** Called when `failure` is set or cleared. */
  readonly onHealth: () => void;
}

/** Sends the requests of one tick to one partition of the store together, and paces retries. */
export class Outbox {
  /** Why the latest batch failed, if it did. */
  failure: LockStoreError | undefined;
  /** A running average of the time that a batch takes. */
  roundTrip = 0;

  /** Renewals and removals go first, so that a flood of new callers costs nobody a lease. */
  private urgent: Sender[] = [];
  private ordinary: Sender[] = [];
  private readonly batchSize: number;
  private readonly concurrency: number;
  private underWay = 0;
  private scheduled = false;
  private failures = 0;
  private pause: NodeJS.Timeout | undefined;
  private closed = false;

  constructor(private readonly options: OutboxOptions) {
    this.batchSize = options.connection.batchSize ?? 64;
    this.concurrency = options.connection.concurrency ?? 4;
  }

  post(sender: Sender, urgent: boolean): void {
    (urgent ? this.urgent : this.ordinary).push(sender);
    this.schedule();
  }

  close(): void {
    this.closed = true;
    clearTimeout(this.pause);
  }

  private schedule(): void {
    if (this.scheduled || this.urgent.length + this.ordinary.length === 0) return;
    this.scheduled = true;
    setImmediate(this.flush);
  }

  private readonly flush = (): void => {
    this.scheduled = false;
    if (this.pause || this.closed) return;
    const concurrency = this.failure ? 1 : this.concurrency;
    while (this.underWay < concurrency && this.urgent.length + this.ordinary.length > 0) {
      const due = this.urgent.splice(0, this.batchSize);
      due.push(...this.ordinary.splice(0, this.batchSize - due.length));
      void this.send(due);
    }
  };

  private async send(due: Sender[]): Promise<void> {
    const senders: Sender[] = [];
    const requests: TicketRequest[] = [];
    for (const sender of due) {
      const request = sender.nextRequest();
      if (!request) continue;
      senders.push(sender);
      requests.push(request);
    }
    if (requests.length === 0) return;

    const sentAt = now();
    let statuses: TicketStatus[];
    this.underWay++;
    try {
      statuses = await within(this.options.timeout, this.options.connection.send(requests));
      this.roundTrip += (now() - sentAt - this.roundTrip) / 8;
    } catch (error) {
      statuses = requests.map(() => ({ state: 'failed', error }));
    }
    this.underWay--;
    if (!this.closed) this.deliver(senders, statuses, sentAt);
  }

  private deliver(senders: Sender[], statuses: TicketStatus[], sentAt: number): void {
    const failed = statuses.find((status) => status.state === 'failed');
    const failure = failed && toStoreError(failed.error);
    this.record(failure);

    const heldUp = failure ? [...this.urgent.splice(0), ...this.ordinary.splice(0)] : [];
    for (const [index, sender] of senders.entries()) {
      const status = statuses[index]!;
      if (failure && status.state === 'failed') sender.failed(failure);
      else sender.answered(status, sentAt);
    }
    if (failure) for (const sender of heldUp) sender.failed(failure);
    this.schedule();
  }

  private record(failure: LockStoreError | undefined): void {
    if (!failure && !this.failure) return;
    this.failure = failure;
    this.failures = failure ? this.failures + 1 : 0;
    clearTimeout(this.pause);
    this.pause =
      failure && setTimeout(this.resume, backoff(this.failures, this.options.longestPause));
    this.options.onHealth();
  }

  private readonly resume = (): void => {
    this.pause = undefined;
    this.flush();
  };
}
