import { Chain } from './chain.js';
import type { Clock } from './clock.js';

const BATCH_SIZE = 128;

export interface BatchRules<Request, Answer> {
  /** Answers each request in its place. */
  send(requests: Request[]): Promise<Answer[]>;
  /** How many batches may be under way. */
  readonly concurrency: number;
  /** The share of a batch that a large request takes up. One that needs more goes alone. */
  shareOf?(request: Request): number;
  /** Whether requests with one key get one answer, as reads can. Else they go in separate batches. */
  readonly mergesKeys?: boolean;
}

/**
 * Sends the requests of one tick together, and only so many batches at once. A burst thus waits
 * here, and not on a connection where it would use up its own deadlines and hold up renewals. No
 * request joins a batch that is already under way, which could give it an older answer.
 */
export class RequestBatcher<Request, Answer> {
  private readonly waiting = new Chain<PendingBatch<Request, Answer>>();
  private underWay = 0;
  private scheduled = false;

  constructor(
    private readonly clock: Clock,
    private readonly rules: BatchRules<Request, Answer>,
  ) {}

  ask(request: Request, key: unknown = request): Promise<Answer> {
    let batch = this.waiting.last;
    const same = batch?.answerByKey.get(key);
    if (same && this.rules.mergesKeys) return same;
    const share = this.rules.shareOf?.(request) ?? 0;
    if (!batch || same || batch.requests.length === BATCH_SIZE || batch.filled + share > 1) {
      this.waiting.push((batch = new PendingBatch()));
      this.schedule();
    }
    return batch.add(request, key, share);
  }

  /** An idle store gets its batch at once, and works on that while the next one is gathered. */
  private schedule(): void {
    if (this.scheduled || this.waiting.size === 0) return;
    this.scheduled = true;
    if (this.underWay === 0) this.clock.nextTick(this.flush);
    else this.clock.setImmediate(this.flush);
  }

  private readonly flush = (): void => {
    this.scheduled = false;
    while (this.waiting.first && this.underWay < this.rules.concurrency) {
      void this.send(this.waiting.first);
    }
  };

  /** A failure also fails those that wait, or an outage would take a deadline for each few of them. */
  private async send(batch: PendingBatch<Request, Answer>): Promise<void> {
    this.waiting.remove(batch);
    this.underWay++;
    try {
      const answers = await this.rules.send(batch.requests);
      batch.resolvers.forEach((resolve, place) => resolve(answers[place]!));
    } catch (error) {
      const failure = Promise.reject(error);
      for (const failed of [batch, ...this.waiting.toArray()]) {
        this.waiting.remove(failed);
        for (const resolve of failed.resolvers) resolve(failure);
      }
    }
    this.underWay--;
    this.schedule();
  }
}

class PendingBatch<Request, Answer> {
  previous: this | undefined;
  next: this | undefined;
  readonly requests: Request[] = [];
  readonly answerByKey = new Map<unknown, Promise<Answer>>();
  readonly resolvers: ((answer: Answer | Promise<never>) => void)[] = [];
  filled = 0;

  add(request: Request, key: unknown, share: number): Promise<Answer> {
    this.requests.push(request);
    const answer = new Promise<Answer>((resolve) => this.resolvers.push(resolve));
    this.answerByKey.set(key, answer);
    this.filled += share;
    return answer;
  }
}
