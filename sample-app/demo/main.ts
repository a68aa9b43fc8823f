// npm run demo [-- --store URL]: a flash sale on three instances, without the lock and then with it.
import { once } from 'node:events';
import { parseArgs } from 'node:util';
import { MemoryStockRepository } from '../stock/memory-stock.repository.js';
import { flashSale, type Outcome } from './flash-sale.js';
import { type Fleet, startInProcess, startProcesses } from './fleet.js';

const SALE = { stock: 100, buyers: 1000 };

const interrupted = Promise.race(['SIGINT', 'SIGTERM'].map((signal) => once(process, signal)));

try {
  await demo(storeArgument());
} catch (error) {
  console.error((error as Error).message);
  process.exitCode = 1;
}

async function demo(store: string | undefined): Promise<void> {
  // The stock stays in this process, so the store only sees locks, in a namespace of their own.
  const stock = new MemoryStockRepository();
  const fleet = await (store
    ? startProcesses({ stock, locks: { store, namespace: 'lock-demo' } })
    : startInProcess(stock));
  try {
    await Promise.race([
      show(fleet),
      interrupted.then(() => Promise.reject(new Error('Stopped.'))),
    ]);
  } finally {
    await fleet.stop();
  }
}

function storeArgument(): string | undefined {
  // The parser's own message would repeat a misplaced URL, with its password.
  const usage = new Error('Usage: npm run demo [-- --store URL]');
  let store: string | undefined;
  try {
    store = parseArgs({ options: { store: { type: 'string' } } }).values.store;
  } catch {
    throw usage;
  }
  if (store === '') throw usage;
  // Processes cannot share memory://, so it means the same as no store.
  return /^\s*memory:/i.test(store ?? '') ? undefined : store;
}

async function show({ urls, processes }: Fleet): Promise<void> {
  const fleet = processes.length > 0 ? 'processes' : 'instances in one process';
  console.log(
    `${SALE.buyers} buyers at once want ${SALE.stock} items from ${urls.length} ${fleet}.`,
  );
  console.log('A read or write of the stock takes 1 ms, and under the lock buyers take turns.');

  const unlocked = await flashSale(urls, { ...SALE, locked: false });
  const locked = await flashSale(urls, { ...SALE, locked: true });
  console.table({ 'without the lock': toRow(unlocked), 'with @Locked': toRow(locked) });

  if (locked.sold !== SALE.stock || locked.failed > 0) {
    throw new Error(`The locked sale sold ${locked.sold}, and ${locked.failed} requests failed.`);
  }
}

function toRow({ sold, requestsPerSecond, p99 }: Outcome): Record<string, number> {
  return {
    stock: SALE.stock,
    sold,
    oversold: Math.max(0, sold - SALE.stock),
    'requests/s': Math.round(requestsPerSecond),
    'p99 ms': Math.round(p99),
  };
}
