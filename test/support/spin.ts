import { setImmediate } from 'node:timers/promises';

/** For `duration` at least, makes each turn of the event loop take `turn`. It blocks at once. */
export async function spin(duration: number, turn: number): Promise<void> {
  const never = new Int32Array(new SharedArrayBuffer(4));
  for (let spent = 0; spent < duration; spent += turn) {
    if (spent > 0) await setImmediate();
    Atomics.wait(never, 0, 0, turn);
  }
}
