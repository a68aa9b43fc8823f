/**
 * A promise that tells when someone asks for its result, by `await`, `return` or `then`. A
 * transaction has no frame to find in a stack, so this is how a call in one is told from a fork.
 */
export class UsedPromise<T> extends Promise<T> {
  private onUse: (() => void) | undefined;

  static override get [Symbol.species](): PromiseConstructor {
    return Promise;
  }

  static of<T>(source: Promise<T>, onUse: (() => void) | undefined): Promise<T> {
    const promise = new UsedPromise<T>((resolve) => resolve(source));
    promise.onUse = onUse;
    return promise;
  }

  /** For a promise that is handed out in place of `source`, which it has only just awaited. */
  static passOn<T>(source: Promise<unknown>, derived: Promise<T>): Promise<T> {
    if (!(source instanceof UsedPromise)) return derived;
    const { onUse } = source;
    source.onUse = undefined;
    return UsedPromise.of(derived, onUse);
  }

  // oxlint-disable-next-line unicorn/no-thenable
  override then<Value = T, Fallback = never>(
    onValue?: ((value: T) => Value | PromiseLike<Value>) | null,
    onError?: ((reason: unknown) => Fallback | PromiseLike<Fallback>) | null,
  ): Promise<Value | Fallback> {
    if (onValue) this.onUse?.();
    return super.then(onValue, onError);
  }
}
