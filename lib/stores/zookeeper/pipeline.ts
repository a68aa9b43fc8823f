import type { Link } from './client/link.js';
import { Code, type Operation, type OperationResult } from './client/protocol.js';
import { Queue } from './queue.js';

/** A request of 1 MiB costs the connection. This leaves room for the operations' data and headers. */
const LONGEST_PATHS = 400_000;

interface PipelineStep {
  readonly operations: readonly Operation[];
  readonly resolve: (outcome: OperationResult | Promise<OperationResult>) => void;
}

/**
 * Joins the small transactions that are asked for at one moment into a single one, which costs the
 * server one proposal and one log entry. Each caller still gets the outcome of its own.
 */
export class Pipeline {
  private steps: PipelineStep[] = [];
  private pathsLength = 0;
  private readonly readings = new Map<string, Promise<Queue>>();

  constructor(readonly link: Link) {}

  /** For operations that will most likely succeed. */
  together(...operations: Operation[]): Promise<OperationResult> {
    const length = operations.reduce((sum, { path }) => sum + path.length, 0);
    if (this.pathsLength + length > LONGEST_PATHS) this.flush();
    this.pathsLength += length;
    if (this.steps.length === 0) void Promise.resolve().then(() => this.flush());
    return new Promise((resolve) => this.steps.push({ operations, resolve }));
  }

  /** For an operation that may well fail, or that needs a zxid to itself. */
  alone(operation: Operation): Promise<OperationResult> {
    this.flush();
    return this.link.transact([operation]);
  }

  /** Reads a queue right behind this moment's transactions, once however many ask for it. */
  read(parent: string): Promise<Queue> {
    let reading = this.readings.get(parent);
    if (!reading) {
      reading = Promise.resolve().then(() => {
        this.readings.delete(parent);
        this.flush();
        return Queue.read(this.link, parent);
      });
      this.readings.set(parent, reading);
    }
    return reading;
  }

  private flush(): void {
    const { steps } = this;
    if (steps.length === 0) return;
    this.steps = [];
    this.pathsLength = 0;
    const sent = this.link.transact(steps.flatMap(({ operations }) => operations));
    sent.then(
      (outcome) => this.shareOut(steps, outcome),
      () => steps.forEach(({ resolve }) => resolve(sent)),
    );
  }

  private shareOut(steps: readonly PipelineStep[], outcome: OperationResult): void {
    const { code, failedAt, paths } = outcome;
    let end = 0;
    for (const { operations, resolve } of steps) {
      const start = end;
      end += operations.length;
      if (code === Code.ok) {
        resolve({ ...outcome, paths: paths.slice(start, end) });
      } else if (start === 0 && failedAt < end) {
        resolve(outcome);
      } else {
        // One refusal undid them all, and may be due to a step before it that is now undone. The
        // server names only the first, so trying again together could take a round trip for each.
        resolve(this.link.transact(operations));
      }
    }
  }
}
