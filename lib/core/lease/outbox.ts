import type { Clock, Timer } from '../../base/clock.js';
import { LockStoreError, toStoreError } from '../../base/errors.js';
import { backoff } from '../../base/time.js';
import type { TicketRequest, TicketStatus } from '../store/contract.js';
import type { Courier, TicketSender } from './ticket-sender.js';

/** The way to the store that one or more outboxes share. */
export interface Channel {
  readonly clock: Clock;
  readonly timeout: number;
  readonly longestBackoff: number;
  /** How many batches are under way in all of its outboxes. */
  batches: number;
  /** Calls one of the two, later. `answer` gets a status for each request. */
  send(
    requests: TicketRequest[],
    answer: (statuses: TicketStatus[]) => void,
    fail: (error: unknown) => void,
  ): void;
  /** An outbox's `failure` was set or cleared. */
  healthChanged(): void;
  /** Whether this process has stood still since a batch left, which the store is not to blame for. */
  stalledSince(sentAt: number): boolean;
}

class SentRequests {
  /** When it was given its time anew, after a stall. */
  resumedAt: number | undefined;

  constructor(
    readonly senders: TicketSender[],
    readonly sentAt: number,
  ) {}
}

/** So many requests go as two batches: the store then works on one, and this process on the other. */
const WORTH_HALVING = 32;

/** Sends the requests of one tick to one partition of the store together, and paces retries. */
export class Outbox implements Courier {
  /** Why the latest batch failed, if it did. */
  failure: LockStoreError | undefined;
  /** A running average of the time that a batch takes. */
  roundTrip = 0;

  private readonly clock: Clock;
  /** Renewals and removals go first, so that a flood of new callers costs nobody a lease. */
  private readonly urgent: TicketSender[] = [];
  private readonly ordinary: TicketSender[] = [];
  private underWay: SentRequests[] = [];
  private deadlineTimer: Timer | undefined;
  private retry: Timer | undefined;
  private scheduled = false;
  private failures = 0;
  private closed = false;

  constructor(
    private readonly channel: Channel,
    private readonly batchSize = 128,
    private readonly concurrency = 4,
  ) {
    this.clock = channel.clock;
  }

  post(sender: TicketSender, urgent: boolean): void {
    (urgent ? this.urgent : this.ordinary).push(sender);
    if (this.scheduled) return;
    this.scheduled = true;
    this.clock.setImmediate(this.flush);
  }

  /** Sends what is posted as soon as the running callers have had their say. */
  sendEarly(): void {
    this.clock.nextTick(this.flush);
  }

  close(): void {
    this.closed = true;
    this.clock.clearTimeout(this.retry);
    this.clock.clearTimeout(this.deadlineTimer);
  }

  private get due(): number {
    return this.urgent.length + this.ordinary.length;
  }

  private takeSenders(count: number): TicketSender[] {
    const { urgent, ordinary } = this;
    if (urgent.length === 0) return ordinary.splice(0, count);
    if (ordinary.length === 0) return urgent.splice(0, count);
    const first = urgent.splice(0, count);
    return first.concat(ordinary.splice(0, count - first.length));
  }

  private readonly flush = (): void => {
    this.scheduled = false;
    if (this.retry || this.closed) return;
    const concurrency = this.failure ? 1 : this.concurrency;
    while (this.underWay.length < concurrency && this.due > 0) {
      const halve = this.underWay.length === 0 && concurrency > 1 && this.due >= WORTH_HALVING;
      this.send(Math.min(this.batchSize, halve ? Math.ceil(this.due / 2) : this.due));
    }
  };

  private send(count: number): void {
    const taken = this.takeSenders(count);
    const asked = taken.map((sender) => sender.nextRequest(this));
    const allAsk = asked.every((request) => request !== undefined);
    const requests = allAsk ? asked : asked.filter((request) => request !== undefined);
    const senders = allAsk ? taken : taken.filter((_, index) => asked[index]);
    if (requests.length === 0) return;

    const { channel, clock } = this;
    const batch = new SentRequests(senders, clock.now());
    this.underWay.push(batch);
    channel.batches++;
    this.deadlineTimer ??= clock.setTimeout(this.checkDeadlines, channel.timeout).unref();
    channel.send(
      requests,
      (statuses) => {
        this.roundTrip += (clock.now() - batch.sentAt - this.roundTrip) / 8;
        // Answers that arrive together are dealt with one by one, each followed by the requests
        // that it leads to. That keeps the batches apart.
        if (this.underWay.length <= 1) return this.deliver(batch, statuses);
        void new Promise<void>((resolve) => clock.setImmediate(resolve)).then(() =>
          this.deliver(batch, statuses),
        );
      },
      (error) => this.fail(batch, error),
    );
  }

  /** After a stall, timers run before sockets are read, so waiting answers get their chance first. */
  private readonly checkDeadlines = (): void => {
    this.clock.setImmediate(() => this.clock.setImmediate(this.failOverdue));
  };

  private readonly failOverdue = (): void => {
    const { channel, clock } = this;
    const { timeout } = channel;
    this.deadlineTimer = undefined;
    for (const batch of this.underWay) {
      if (channel.stalledSince(batch.sentAt)) batch.resumedAt ??= clock.now();
      const left = (batch.resumedAt ?? batch.sentAt) + timeout - clock.now();
      if (left <= 0) this.fail(batch, new Error(`no answer within ${timeout} ms`));
      else this.deadlineTimer ??= clock.setTimeout(this.checkDeadlines, left).unref();
    }
  };

  private fail(batch: SentRequests, error: unknown): void {
    this.deliver(
      batch,
      batch.senders.map(() => ({ state: 'failed', error })),
    );
  }

  private deliver(batch: SentRequests, statuses: TicketStatus[]): void {
    const place = this.underWay.indexOf(batch);
    if (place === -1 || this.closed) return;
    this.underWay = this.underWay.toSpliced(place, 1);
    // The callers that this wakes run as microtasks, and a tick that is queued from one follows them.
    // While other partitions have answers coming, their callers will add to this one's next batch.
    const othersBusy = --this.channel.batches > this.underWay.length;
    this.scheduled = true;
    if (othersBusy) this.clock.setImmediate(this.flush);
    else this.sendEarly();

    const failed = statuses.find(isOutage);
    const excused = failed !== undefined && this.isExcused(batch);
    const failure = failed && !excused ? toStoreError(failed.error) : undefined;
    this.record(failure);
    const heldUp = failure ? this.takeSenders(this.due) : [];
    const time = this.clock.now();
    batch.senders.forEach((sender, index) => {
      const status = statuses[index]!;
      if (status.state !== 'failed') return sender.answered(status, batch.sentAt, time);
      if (excused) return sender.repeat();
      const error = status.error === failed?.error ? failure! : toStoreError(status.error);
      sender.failed(error, status.keyOnly === true);
    });
    // Without its cause, as a fault in one key's set-up is no reason to give up on the others.
    const delay = failure && new LockStoreError(failure.message);
    for (const sender of heldUp) sender.failed(delay!, false);
  }

  /** A stall can cost the connection, as the thread takes ZooKeeper's. Only a second try shows more. */
  private isExcused({ senders, sentAt }: SentRequests): boolean {
    if (this.failure || senders.some(({ repeated }) => repeated)) return false;
    return this.channel.stalledSince(sentAt);
  }

  private record(failure: LockStoreError | undefined): void {
    if (!failure && !this.failure) return;
    const { clock, channel } = this;
    this.failure = failure;
    this.failures = failure ? this.failures + 1 : 0;
    clock.clearTimeout(this.retry);
    this.retry =
      failure &&
      clock.setTimeout(this.resume, backoff(this.failures, channel.longestBackoff, clock));
    channel.healthChanged();
  }

  private readonly resume = (): void => {
    this.retry = undefined;
    this.flush();
  };
}

function isOutage(status: TicketStatus): status is TicketStatus & { state: 'failed' } {
  return status.state === 'failed' && !status.keyOnly;
}
