import { systemClock } from '../../../base/clock.js';
import { quote } from '../../../base/text.js';
import { now, sleep } from '../../../base/time.js';
import type { Lane } from '../table/lane.js';
import type { Edit } from './edit.js';

/** A row that stays locked and unchanged for this many milliseconds is not merely in demand. */
const STILL_FOR = 30;
/** A suspect that nobody has asked about for this long is forgotten. */
const REMEMBERED_FOR = 600_000;

interface Suspect {
  /** The version at which it was last found locked. */
  readonly version: number | undefined;
  readonly seenAt: number;
}

/**
 * Finds the rows that a foreign transaction keeps locked. A statement that touches one waits, with
 * all the other keys of its batch, so they are left out until they are free again.
 */
export class StuckRows {
  private readonly suspects = new Map<string, Suspect>();

  get suspectsAny(): boolean {
    return this.suspects.size > 0;
  }

  /** A statement on these rows was held up. */
  suspect(edits: readonly Edit[]): void {
    const seenAt = now();
    for (const [name, suspect] of this.suspects) {
      if (suspect.seenAt < seenAt - REMEMBERED_FOR) this.suspects.delete(name);
    }
    for (const { name } of edits) this.suspects.set(name, { version: undefined, seenAt });
  }

  /** Fails those of the edits whose rows are stuck. */
  async failAmong(edits: readonly Edit[], lane: Lane): Promise<void> {
    let doubtful = edits.filter(({ name }) => this.suspects.has(name));
    for (let look = 0; look < 2 && doubtful.length > 0; look++) {
      if (look > 0) await sleep(systemClock, STILL_FOR);
      const names = doubtful.map(({ name }) => name);
      const before = names.map((name) => this.suspects.get(name)?.version);
      for (const name of names) this.suspects.delete(name);
      const locked = await lane.use((session) => session.lockedRows(names));
      for (const { name, version } of locked) {
        const at = names.indexOf(name);
        this.suspects.set(name, { version, seenAt: now() });
        if (before[at] === version) doubtful[at]!.fail(stuck(name));
      }
      doubtful = doubtful.filter(
        ({ name, done }) => !done && locked.some((row) => row.name === name),
      );
    }
    for (const { name } of doubtful) this.suspects.delete(name);
  }
}

function stuck(name: string): Error {
  return new Error(`another transaction keeps the row ${quote(name)} of the lock table locked`);
}
