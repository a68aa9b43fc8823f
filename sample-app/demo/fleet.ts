import { type ChildProcess, fork } from 'node:child_process';
import { MemoryStore } from 'nestjs-distributed-lock';
import type { AppSettings } from '../app.module.js';
import type { StockRepository } from '../stock/stock.repository.js';
import { answer, RemoteStock, type StockCall } from './remote-stock.js';

const INSTANCES = 3;

/** Instances of the app that share one stock and one lock store. */
export interface Fleet {
  readonly urls: readonly string[];
  readonly processes: readonly ChildProcess[];
  stop(): Promise<unknown>;
}

/** What an instance's process is told. */
export type ParentMessage =
  | { type: 'start'; locks: AppSettings['locks'] }
  | { type: 'answer'; serial: number; result: unknown };

/** What an instance's process says. */
export type InstanceMessage =
  | { type: 'ready'; url: string }
  | { type: 'failed'; reason: string }
  | { type: 'call'; serial: number; call: StockCall };

/** Separate Nest applications in this process, on one `MemoryStore`. */
export async function startInProcess(stock: StockRepository): Promise<Fleet> {
  const { startInstance } = await import('./instance.js');
  const settings = {
    stock: new RemoteStock((call) => answer(stock, call)),
    locks: { store: new MemoryStore() },
  };
  const apps = await Promise.all(Array.from({ length: INSTANCES }, () => startInstance(settings)));
  return {
    urls: await Promise.all(apps.map((app) => app.getUrl())),
    processes: [],
    stop: () => Promise.all(apps.map((app) => app.close())),
  };
}

/** Separate processes, on the store at the URL in `locks`. */
export async function startProcesses({ stock, locks }: AppSettings): Promise<Fleet> {
  const script = new URL('instance-process.js', import.meta.url);
  const processes = Array.from({ length: INSTANCES }, () => {
    // Ctrl+C must miss them, so that the demo can stop them in order, with no ticket left.
    return fork(script, { serialization: 'advanced', detached: true, execArgv: [] });
  });
  const exits = processes.map((child) => new Promise((resolve) => child.on('exit', resolve)));
  const stop = (): Promise<unknown> => {
    for (const child of processes) child.kill();
    return Promise.all(exits);
  };
  try {
    const urls = await Promise.all(processes.map((child) => serve(child, { stock, locks })));
    return { urls, processes, stop };
  } catch (error) {
    await stop();
    throw error;
  }
}

/** Answers an instance's calls from now on, and resolves to its URL once it listens. */
function serve(child: ChildProcess, { stock, locks }: AppSettings): Promise<string> {
  // An instance that has died needs no answer.
  const tell = (message: ParentMessage): boolean => child.send(message, () => {});
  return new Promise((resolve, reject) => {
    child.on('exit', () => reject(new Error('An instance ended while it was starting.')));
    child.on('message', (message: InstanceMessage) => {
      if (message.type === 'ready') return resolve(message.url);
      if (message.type === 'failed') return reject(new Error(message.reason));
      const { serial, call } = message;
      void answer(stock, call).then((result) => tell({ type: 'answer', serial, result }));
    });
    tell({ type: 'start', locks });
  });
}
