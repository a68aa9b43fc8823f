import { LockStoreError, toStoreError } from './errors.js';
import type { StoreConnection, TicketRequest, TicketStatus } from './store.js';
import { backoff, clearTimeout, now, setImmediate, setTimeout } from './time.js';

/** A ticket with something to tell the store. It has one request under way at most. */
export interface Sender {
  /** What to send now, if there still is something. */
  nextRequest(): TicketRequest | undefined;
  answered(status: TicketStatus, sentAt: number, receivedAt: number): void;
  /** Its request failed, or is held up behind one that did. It has to post again. */
  failed(error: LockStoreError): void;
}

const RESOLVED = Promise.resolve();

interface Batch {
  readonly senders: Sender[];
  readonly sentAt: number;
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
  /** Oldest first. */
  private underWay: Batch[] = [];
  private watchdog: NodeJS.Timeout | undefined;
  private scheduled = false;
  private failures = 0;
  private pause: NodeJS.Timeout | undefined;
  private closed = false;

  constructor(private readonly options: OutboxOptions) {
    this.batchSize = options.connection.batchSize ?? 128;
    this.concurrency = options.connection.concurrency ?? 4;
  }

  post(sender: Sender, urgent: boolean): void {
    (urgent ? this.urgent : this.ordinary).push(sender);
    if (this.scheduled) return;
    this.scheduled = true;
    setImmediate(this.flush);
  }

  close(): void {
    this.closed = true;
    clearTimeout(this.pause);
    clearTimeout(this.watchdog);
  }

  private readonly flush = (): void => {
    this.scheduled = false;
    if (this.pause || this.closed) return;
    const concurrency = this.failure ? 1 : this.concurrency;
    while (this.underWay.length < concurrency && this.urgent.length + this.ordinary.length > 0) {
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

    const batch = { senders, sentAt: now() };
    this.underWay.push(batch);
    this.watchdog ??= setTimeout(this.watch, this.options.timeout).unref();
    let statuses: TicketStatus[];
    try {
      statuses = await this.options.connection.send(requests);
      this.roundTrip += (now() - batch.sentAt - this.roundTrip) / 8;
    } catch (error) {
      statuses = failAll(batch, error);
    }
    // Answers that arrive together are dealt with one by one, each followed by the requests that it
    // leads to. That way the store works on one batch while this process works on the next.
    if (this.underWay.length > 1) setImmediate(() => this.deliver(batch, statuses));
    else this.deliver(batch, statuses);
  }

  /** After a stall, timers run before sockets are read, so waiting answers get their chance first. */
  private readonly watch = (): void => {
    setImmediate(() => setImmediate(this.failOverdue));
  };

  private readonly failOverdue = (): void => {
    const { timeout } = this.options;
    this.watchdog = undefined;
    for (const batch of this.underWay) {
      const left = batch.sentAt + timeout - now();
      if (left <= 0)
        this.deliver(batch, failAll(batch, new Error(`no answer within ${timeout} ms`)));
      else this.watchdog ??= setTimeout(this.watch, left).unref();
    }
  };

  private deliver(batch: Batch, statuses: TicketStatus[]): void {
    if (!this.underWay.includes(batch) || this.closed) return;
    this.underWay = this.underWay.filter((other) => other !== batch);
    // The callers that this wakes run as microtasks, and a tick that is queued from one follows them.
    this.scheduled = true;
    void RESOLVED.then(this.flushAfterMicrotasks);

    const failed = statuses.find((status) => status.state === 'failed');
    const failure = failed && toStoreError(failed.error);
    this.record(failure);

    const heldUp = failure ? [...this.urgent.splice(0), ...this.ordinary.splice(0)] : [];
    const time = now();
    batch.senders.forEach((sender, index) => {
      const status = statuses[index]!;
      if (status.state !== 'failed') sender.answered(status, batch.sentAt, time);
      else sender.failed(status.error === failed?.error ? failure! : toStoreError(status.error));
    });
    if (heldUp.length === 0) return;
    // Without its cause, as a fault in one key's set-up is no reason to give up on the others.
    const delay = new LockStoreError(failure!.message);
    for (const sender of heldUp) sender.failed(delay);
  }

  private readonly flushAfterMicrotasks = (): void => process.nextTick(this.flush);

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

function failAll({ senders }: Batch, error: unknown): TicketStatus[] {
  return senders.map(() => ({ state: 'failed', error }));
}
