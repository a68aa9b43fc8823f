import { existsSync } from 'node:fs';
import { fileURLToPath, pathToFileURL } from 'node:url';
import {
  MessageChannel,
  type MessagePort,
  receiveMessageOnPort,
  Worker,
} from 'node:worker_threads';
import { callSites } from '../../base/call-sites.js';
import { machineTime, systemClock } from '../../base/clock.js';
import { messageOf } from '../../base/text.js';
import type { StallReport, StallThread, ThreadStart } from './messages.js';

/** A thread that keeps dying is not worth starting again. */
const MOST_DEATHS = 3;
const PRELOAD =
  /(?<!\S)(-r|--require|--import|--(experimental[-_])?loader)(=| +)("(\\.|[^"\\])*"|\S)+/g;
const THIS_FILE = /core[\\/]stall[\\/]thread(\.[jt]s)$/;

/** One thread serves every locker of the process, and ends with the last of them. */
let worker: Worker | undefined;
/** The ports that it has been given, each with whom to tell of its death. */
const clients = new Map<MessagePort, (reason: string) => void>();
let deaths = 0;

export const systemThread: StallThread = (onDeath) => {
  const { port1: port, port2: farEnd } = new MessageChannel();
  return {
    send(job) {
      try {
        port.postMessage(job);
      } catch {
        // Not the error's own words, which quote the function, and perhaps a password in it.
        throw new Error(`the store's settings have a function in them, such as for a password`);
      }
      if (clients.has(port)) return;
      (worker ??= startWorker()).postMessage(farEnd, [farEnd]);
      clients.set(port, onDeath);
    },
    receive: () => receiveMessageOnPort(port)?.message as StallReport | undefined,
    close() {
      port.close();
      if (!clients.delete(port) || clients.size > 0) return;
      // Not `terminate`, which leaves open the files that the thread is loading.
      worker?.postMessage(undefined);
      worker = undefined;
    },
  };
};

function startWorker(): Worker {
  if (deaths >= MOST_DEATHS) throw new Error(`the thread has died ${deaths} times`);
  const file = ownFile();
  if (!file) throw new Error('this runtime does not show which file the code is in');
  const script = file.replace(THIS_FILE, 'stall-thread$1');
  if (script === file || !existsSync(script)) {
    throw new Error('this package is bundled, so the thread has no file to start from');
  }
  // In this order, a delay between the two makes the thread's times early, and leases shorter.
  const time = systemClock.now();
  const workerData: ThreadStart = { time, machineTime: machineTime() };
  const options = { workerData, execArgv: [] };
  const started = withoutPreloads(() =>
    script.endsWith('.ts')
      ? new Worker(throughTsx(script), { ...options, eval: true })
      : new Worker(script, options),
  );
  let reason = 'it was stopped';
  started.on('error', (error) => (reason = messageOf(error)));
  started.on('exit', () => {
    if (worker !== started) return;
    worker = undefined;
    deaths++;
    for (const onDeath of clients.values()) onDeath(reason);
  });
  started.unref();
  return started;
}

/**
 * A tracer must not start a second time. Yarn's Plug'n'Play stays, as it finds the drivers. The
 * thread inherits the change: in an `env` of its own, Node refuses flags such as `--use-openssl-ca`.
 */
function withoutPreloads(start: () => Worker): Worker {
  const { env } = process;
  const given = env.NODE_OPTIONS;
  if (!given) return start();
  env.NODE_OPTIONS = given.replace(PRELOAD, (option) => (/\.pnp\./.test(option) ? option : ''));
  try {
    return start();
  } finally {
    env.NODE_OPTIONS = given;
  }
}

/** Both builds come from this source, so it can use neither `import.meta` nor `__filename`. */
function ownFile(): string {
  const name = callSites(2)[1]?.getFileName() ?? '';
  return name.startsWith('file:') ? fileURLToPath(name) : name;
}

/** This package's own tests run its TypeScript sources, and a thread inherits no loader. */
function throughTsx(script: string): string {
  const url = JSON.stringify(pathToFileURL(script));
  return `import('tsx/esm/api').then(({ register }) => (register(), import(${url})))`;
}
