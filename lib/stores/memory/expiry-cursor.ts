/**
 * Walks round a map, two entries a step. With a step for each entry that is added, expired entries
 * go as fast as new ones come, and no timer has to keep the store alive.
 */
export class ExpiryCursor {
  private cursor: Iterator<string, undefined> | undefined;

  constructor(
    private readonly entries: ReadonlyMap<string, unknown>,
    private readonly dropIfExpired: (name: string) => unknown,
  ) {}

  step(): void {
    for (let visits = 0; visits < 2; visits++) {
      const next = (this.cursor ??= this.entries.keys()).next();
      if (next.done) this.cursor = undefined;
      else this.dropIfExpired(next.value);
    }
  }
}
