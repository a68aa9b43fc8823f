import { fork } from 'node:child_process';
import { once } from 'node:events';
import { rmSync } from 'node:fs';
import { join } from 'node:path';
import { afterAll, beforeAll, onTestFinished } from 'vitest';
import { LockBusyError } from '../../../lib/base/errors.js';
import { resolveStore } from '../../../lib/stores/resolve-store.js';
import { channel } from '../../chaos/channel.js';
import { type Deployment, scratchDirectory } from '../../servers/server-process.js';
import { compile } from '../../support/compile.js';
import { openInstance } from '../../support/instance.js';
import type { Tools } from './holder.js';

/** Long enough for a thread to start, load a driver and connect on a busy machine. */
export const TTL = 2500;

/** Returns a function that runs a scenario in a new process. The scenario sees only its arguments. */
export function useHolders() {
  const directory = scratchDirectory('stall');
  let program: string;
  beforeAll(async () => {
    program = await compile(join(import.meta.dirname, 'holder.ts'), directory);
  });
  afterAll(() => rmSync(directory, { recursive: true }));

  return <Argument>(
    argument: Argument,
    scenario: (tools: Tools, argument: Argument) => unknown,
    env: Record<string, string> = {},
  ) => {
    const child = fork(program, {
      execArgv: [],
      env: { ...process.env, ...env },
      stdio: ['pipe', 'pipe', 'inherit', 'ipc'],
    });
    onTestFinished(() => void child.kill('SIGKILL'));
    const exited = once(child, 'exit');
    const crashed = exited.then(([code]) => Promise.reject(new Error(`It exited with ${code}.`)));
    crashed.catch(() => {});
    const run = channel<{ run(job: object): any }>(child, {});
    const result = run('run', { source: String(scenario), argument });
    return {
      /** Resolves once the scenario has called `block`. */
      blocked: () => Promise.race([once(child.stdout!, 'data'), crashed]),
      unblock: () => void child.stdin!.write('u'),
      result: () => Promise.race([result, crashed]),
      /** Resolves to the exit code, once nothing of its own keeps it alive. */
      exit: async () => (child.disconnect(), (await exited)[0]),
    };
  };
}

export async function started<Server extends Pick<Deployment, 'stop'>>(starting: Promise<Server>) {
  const server = await starting;
  onTestFinished(() => server.stop());
  return server;
}

export async function rivalOn(url: string) {
  const rival = await openInstance(await resolveStore(url), { ttl: TTL });
  const isBusy = (key: string) =>
    rival
      .withLock(key, () => false, rival.settings({ wait: 0 }))
      .catch((error: Error) => {
        if (error instanceof LockBusyError) return true;
        throw error;
      });
  return Object.assign(rival, { isBusy });
}
