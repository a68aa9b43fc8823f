import { messageOf } from '../../../base/text.js';
import { clearTimeout, setTimeout } from '../../../base/time.js';
import { configFault } from '../connection/faults.js';

/**
 * Collects the servers' answers without waiting for long on a minority that hangs. Once `majority`
 * are in, the rest get `patience` milliseconds, or none if the answers so far are `decisive`.
 */
export function collectMajority<Answer>(
  asked: readonly Promise<Answer>[],
  majority: number,
  patience: number,
  decisive?: (answers: Answer[]) => boolean,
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
