// A user's report that blocks the event loop for longer than its lease.
import { Logger } from '@nestjs/common';
import { createLocks } from 'nestjs-distributed-lock';

export async function report(store: string): Promise<{ outcome: string; warnings: string[] }> {
  const warnings: string[] = [];
  Logger.overrideLogger({ log() {}, error() {}, warn: (text: string) => warnings.push(text) });
  const locks = await createLocks({ store, namespace: `report${process.pid}`, ttl: 4000 });
  const outcome = await locks
    .withLock('report', () => {
      Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 4500);
      return 'done';
    })
    .catch((error: Error) => error.message);
  await locks.withLock('next', () => {});
  await locks.close();
  return { outcome, warnings };
}
