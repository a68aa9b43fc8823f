import { systemClock } from '../../../base/clock.js';
import { quote } from '../../../base/text.js';
import { now, sleep } from '../../../base/time.js';
import type { Lane } from './lane.js';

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
  suspect(rows: readonly { readonly name: string }[]): void {
    const seenAt = now();
    for (const [name, suspect] of this.suspects) {
      if (suspect.seenAt < seenAt - REMEMBERED_FOR) this.suspects.delete(name);
    }
    for (const { name } of rows) this.suspects.set(name, { version: undefined, seenAt });
  }

  /** An error for each of these rows that is stuck, by name. */
  async among(rows: readonly { readonly name: string }[], lane: Lane): Promise<Map<string, Error>> {
    const errors = new Map<string, Error>();
    let names = rows.map(({ name }) => name).filter((name) => this.suspects.has(name));
    for (let look = 0; look < 2 && names.length > 0; look++) {
      if (look > 0) await sleep(systemClock, STILL_FOR);
      const before = new Map(names.map((name) => [name, this.suspects.get(name)?.version]));
      for (const name of names) this.suspects.delete(name);
      const locked = await lane.use((session) => session.lockedRows(names));
      for (const { name, version } of locked) {
        this.suspects.set(name, { version, seenAt: now() });
        if (before.get(name) === version) errors.set(name, stuck(name));
      }
      names = locked.map(({ name }) => name).filter((name) => !errors.has(name));
    }
    for (const name of names) this.suspects.delete(name);
    return errors;
  }
}

function stuck(name: string): Error {
  return new Error(`another transaction keeps the row ${quote(name)} of the lock table locked`);
}
