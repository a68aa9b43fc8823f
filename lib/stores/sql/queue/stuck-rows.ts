import { systemClock } from '../../../base/clock.js';
import { quote } from '../../../base/text.js';
import { sleep } from '../../../base/time.js';
import { lookUp } from '../session/rows.js';
import type { Lane } from '../table/lane.js';
import type { Edit } from './edit.js';

/** A row that stays locked and unchanged for this many milliseconds is not merely in demand. */
const STILL_FOR = 30;

/**
 * Finds the rows that a foreign transaction keeps locked. A statement that touches one waits, with
 * all the other keys of its batch, so they are left out until they are free again.
 */
export class StuckRows {
  /** By name: the version at which a row was last found locked, or 0. */
  private readonly suspects = new Map<string, number>();

  get suspectsAny(): boolean {
    return this.suspects.size > 0;
  }

  /** A statement on these rows was held up. They are cleared when they are tried again. */
  suspect(edits: readonly Edit[]): void {
    for (const { name } of edits) this.suspects.set(name, 0);
  }

  /** Fails those of the edits whose rows are stuck. */
  async failAmong(edits: readonly Edit[], lane: Lane): Promise<void> {
    for (const lastLook of [false, true]) {
      const doubtful = edits.filter(({ name, done }) => !done && this.suspects.has(name));
      if (doubtful.length === 0) return;
      if (lastLook) await sleep(systemClock, STILL_FOR);
      const names = doubtful.map(({ name }) => name);
      const before = names.map((name) => this.suspects.get(name));
      const locked = lookUp(await lane.use((session) => session.lockedRows(names)));
      for (const [at, { name, version }] of names.map(locked).entries()) {
        if (version !== 0 && version === before[at]) doubtful[at]!.fail(stuck(name));
        else if (version === 0 || lastLook) this.suspects.delete(name);
        else this.suspects.set(name, version);
      }
    }
  }
}

function stuck(name: string): Error {
  return new Error(`another transaction keeps the row ${quote(name)} of the lock table locked`);
}
