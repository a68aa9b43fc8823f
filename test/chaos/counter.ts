/** A read of a key's counter or, with `value`, a write. */
export interface CounterRequest {
  readonly key: string;
  readonly token: string;
  readonly value?: number;
}

/** The resource that the locks guard. It lives outside the workers and the store. */
export class FencedCounters {
  private readonly counters = new Map<string, { fence: bigint; value: number }>();

  /**
   * Returns the value, or `null` for a stale token. Reads raise the fence too: otherwise an old
   * holder could still write between the new holder's read and its write.
   */
  access({ key, token, value }: CounterRequest): number | null {
    const counter = this.counters.get(key) ?? { fence: 0n, value: 0 };
    if (BigInt(token) < counter.fence) return null;
    this.counters.set(key, { fence: BigInt(token), value: value ?? counter.value });
    return value ?? counter.value;
  }
}
