// npm run demo [-- --store URL] [--buyers N]: a flash sale on three instances, with no lock and with each kind.
import { once } from 'node:events';
import { parseArgs } from 'node:util';
import { MemoryStockRepository } from '../stock/memory-stock.repository.js';
import { CROWD, flashSale, type Outcome } from './flash-sale.js';
import { type Fleet, startInProcess, startProcesses } from './fleet.js';

const BUYERS = 6000;

interface Settings {
  store: string | undefined;
  buyers: number;
}

const interrupted = Promise.race(['SIGINT', 'SIGTERM'].map((signal) => once(process, signal)));

try {
  await demo(readArguments());
} catch (error) {
  console.error((error as Error).message);
  process.exitCode = 1;
}

async function demo({ store, buyers }: Settings): Promise<void> {
  // The stock stays in this process, so the store only sees locks, in a namespace of their own.
  const stock = new MemoryStockRepository();
  const fleet = await (store
    ? startProcesses({ stock, locks: { store, namespace: 'lock-demo' } })
    : startInProcess(stock));
  try {
    await Promise.race([
      show(fleet, buyers),
      interrupted.then(() => Promise.reject(new Error('Stopped.'))),
    ]);
  } finally {
    await fleet.stop();
  }
}

function readArguments(): Settings {
  // The parser's own message would repeat a misplaced URL, with its password.
  const usage = new Error('Usage: npm run demo [-- --store URL] [--buyers 2..1000000]');
  const options = { store: { type: 'string' }, buyers: { type: 'string' } } as const;
  let given: { store?: string; buyers?: string };
  try {
    given = parseArgs({ options }).values;
  } catch {
    throw usage;
  }
  const buyers = Number(given.buyers ?? BUYERS);
  if (given.store === '' || !Number.isInteger(buyers) || buyers < 2 || buyers > 1e6) throw usage;
  // Processes cannot share memory://, so it means the same as no store.
  return { store: /^\s*memory:/i.test(given.store ?? '') ? undefined : given.store, buyers };
}

async function show({ urls, processes }: Fleet, buyers: number): Promise<void> {
  const stock = Math.floor(buyers / 2);
  const fleet = processes.length > 0 ? 'processes' : 'instances in one process';
  console.log(
    `${buyers} buyers, up to ${CROWD} at a time, want ${stock} items from ${urls.length} ${fleet}.`,
  );
  console.log('A read or write of the stock takes 1 ms.');

  // Otherwise the first sale would pay for opening the connections and compiling the code.
  for (const route of ['unlocked', 'batched', 'carts'] as const) {
    await flashSale(urls, { stock: Math.floor(stock / 2), buyers: stock, route });
  }
  const unlocked = await flashSale(urls, { stock, buyers, route: 'unlocked' });
  const batched = await flashSale(urls, { stock, buyers, route: 'batched' });
  const carts = await flashSale(urls, { stock, buyers, route: 'carts' });
  const locked = await flashSale(urls, { stock, buyers, route: 'locked' });
  console.table({
    'without the lock': toRow(stock, unlocked),
    'with @Locked': toRow(stock, locked),
    'with @LockedBatch': toRow(stock, batched),
    'in batched carts': toRow(stock, carts),
  });

  for (const { sold, failed } of [locked, batched, carts]) {
    if (sold === stock && failed === 0) continue;
    throw new Error(`A locked sale sold ${sold} of ${stock}, and ${failed} requests failed.`);
  }
}

function toRow(stock: number, { sold, requestsPerSecond, p99 }: Outcome): Record<string, number> {
  return {
    stock,
    sold,
    oversold: Math.max(0, sold - stock),
    'requests/s': Math.round(requestsPerSecond),
    'p99 ms': Math.round(p99),
  };
}
