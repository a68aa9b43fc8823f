// One instance in a process of its own. It reaches the stock by messages to its parent.
import { LockService } from 'nestjs-distributed-lock';
import type { InstanceMessage, ParentMessage } from './fleet.js';
import { startInstance } from './instance.js';
import { RemoteStock } from './remote-stock.js';

const pending = new Map<number, (result: unknown) => void>();
let serial = 0;

const stock = new RemoteStock((call) => {
  return new Promise((resolve) => {
    pending.set(++serial, resolve);
    tell({ type: 'call', serial, call });
  });
});

process.on('message', (message: ParentMessage) => {
  if (message.type === 'start') {
    start(message).catch((error: Error) => tell({ type: 'failed', reason: error.message }));
  } else {
    pending.get(message.serial)?.(message.result);
    pending.delete(message.serial);
  }
});
process.on('disconnect', () => process.exit());

async function start({ locks }: ParentMessage & { type: 'start' }): Promise<void> {
  const app = await startInstance({ stock, locks });
  app.enableShutdownHooks(['SIGTERM']);
  await app.get(LockService).ping();
  tell({ type: 'ready', url: await app.getUrl() });
}

function tell(message: InstanceMessage): void {
  process.send?.(message, () => {});
}
