import type { TicketRequest, TicketStatus } from '../../../core/store/contract.js';
import type { Draft } from './draft.js';
import type { Edit } from './editor.js';

interface Step {
  /** The request's place in its batch. */
  readonly index: number;
  readonly request: TicketRequest;
  status: TicketStatus;
  /** Whether a write that left its ticket out may have been saved. */
  removed: boolean;
}

/** The requests of one batch for one key. Once the edit is done, each step has its answer. */
export class TicketEdit implements Edit {
  readonly steps: Step[] = [];
  /** The tickets that its writes may have granted in passing. */
  readonly woken: string[] = [];
  /** The row as it was last seen, unless the edit failed. */
  draft: Draft | undefined;

  constructor(
    readonly name: string,
    readonly guess: Draft | undefined,
    private readonly ttl: number,
    private readonly batch: number,
    readonly fresh = false,
  ) {}

  add(index: number, request: TicketRequest): this {
    this.steps.push({ index, request, status: { state: 'gone' }, removed: false });
    return this;
  }

  apply(draft: Draft): void {
    this.draft = draft;
    for (const step of this.steps) {
      const status = draft.apply(step.request, this.ttl, this.batch);
      step.status = step.removed ? { state: 'removed' } : status;
    }
  }

  maybeSaved(): void {
    for (const id of this.draft!.woken) this.woken.push(id);
    for (const step of this.steps) step.removed = step.status.state === 'removed';
  }

  fail(error: Error): void {
    this.draft = undefined;
    for (const step of this.steps) step.status = { state: 'failed', error, keyOnly: true };
  }
}
