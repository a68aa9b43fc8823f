import { messageOf } from '../../../base/text.js';
import { clearTimeout, setTimeout } from '../../../base/time.js';
import { configFault } from '../connection/faults.js';

export interface MajorityOptions<Answer> {
  /** The fewest answers that will do. */
  readonly majority: number;
  /** How long to wait for the rest, once that many are in. */
  readonly patience: number;
  /** Whether the answers so far leave nothing for the rest to change. */
  readonly decisive?: (answers: Answer[]) => boolean;
}

/** Collects the servers' answers without waiting for long on a minority that hangs. */
export function collectMajority<Answer>(
  asked: readonly Promise<Answer>[],
  { majority, patience, decisive }: MajorityOptions<Answer>,
): Promise<Answer[]> {
  return new Promise((resolve, reject) => {
    const answers: Answer[] = [];
    const faults: unknown[] = [];
    let timer: NodeJS.Timeout | undefined;
    let done = false;

    const finish = (): void => {
      done = true;
      clearTimeout(timer);
      if (answers.length >= majority) return resolve(answers.slice());
      const fault = configFault(faults);
      reject(
        fault ?? new Error(`no majority of the Redis servers answers (${messageOf(faults[0])})`),
      );
    };
    const tally = (): void => {
      if (done) return;
      if (answers.length + faults.length === asked.length) return finish();
      if (asked.length - faults.length < majority) return finish();
      if (answers.length < majority) return;
      if (decisive?.(answers)) return finish();
      timer ??= setTimeout(finish, patience);
    };
    for (const answer of asked) {
      answer.then(
        (value) => (answers.push(value), tally()),
        (fault: unknown) => (faults.push(fault), tally()),
      );
    }
  });
}
