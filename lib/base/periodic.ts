import { systemClock } from './clock.js';
import { sleep } from './time.js';

/**
 * Pauses, does the work, and starts again, until the signal aborts. Work that fails is left to the
 * next time. The pauses keep the process alive, and the promise never rejects.
 */
export async function repeat(
  pause: () => number,
  work: () => unknown,
  signal: AbortSignal,
  clock = systemClock,
): Promise<void> {
  for (;;) {
    await sleep(clock, pause(), signal);
    if (signal.aborted) return;
    try {
      await work();
    } catch {
      // Whoever needs to hear of an outage does so from their own requests.
    }
  }
}
