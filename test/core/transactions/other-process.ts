// First, as Node 20 cannot require Nest for a CommonJS library while it is still importing it.
import '@nestjs/core';
import { channel } from '../../chaos/channel.js';
import { type Library, openBank, type Order } from './bank.js';

let opened: Awaited<ReturnType<typeof openBank>>;

const methods = {
  open: async ({ library, url }: { library: Library; url: string }) =>
    void (opened = await openBank(library, url)),
  transfer: ({ order, count }: { order: Order; count: number }) =>
    opened.transferMany(order, count),
  /** Whether the key is free, as this process finds it. */
  isFree: async () => {
    const lock = await opened.locks.tryAcquire('accounts');
    await lock?.release();
    return lock !== null;
  },
  close: () => opened.close(),
};
export type OtherProcess = typeof methods;

channel(process, methods);
process.on('disconnect', () => process.exit());
