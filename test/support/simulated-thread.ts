import type { Clock } from '../../lib/base/clock.js';
import type { StallReport, StallThread } from '../../lib/core/stall/messages.js';
import { type Connect, StallRenewer } from '../../lib/core/stall/stall-renewer.js';

/** The thread's rules on a simulated clock, which has to tell the same time as the locker's. */
export function simulatedThread(clock: Clock, connect: Connect): StallThread {
  return () => {
    const reports: StallReport[] = [];
    let renewer: StallRenewer | undefined;
    return {
      send(job) {
        renewer ??= new StallRenewer(job, clock, connect, (report) => reports.push(report));
        renewer.job = job;
      },
      receive: () => reports.shift(),
      close: () => renewer?.close(),
    };
  };
}
