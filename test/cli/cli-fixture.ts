import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { fileURLToPath } from 'node:url';
import { afterAll, beforeAll, expect, onTestFinished } from 'vitest';
import type { LockerOptions } from '../../lib/core/options.js';
import { resolveStore } from '../../lib/stores/resolve-store.js';
import { startRedis } from '../servers/redis.js';
import type { Deployment } from '../servers/server-process.js';
import { openInstance } from '../support/instance.js';

export const binOf = (build: 'esm' | 'cjs') =>
  fileURLToPath(new URL(`../../dist/${build}/cli/main.js`, import.meta.url));

/** Starts a Redis for the calling file, with the built command line and an application on it. */
export function useCli() {
  let redis: Deployment;
  beforeAll(async () => void (redis = await startRedis()));
  afterAll(() => redis.stop());

  return {
    port: () => redis.nodes[0].port,
    app: async (options?: LockerOptions) => openInstance(await resolveStore(redis.url), options),
    cli: (args: string[], { url = redis.url, bin = binOf('esm') } = {}) => start(bin, args, url),
  };
}

function start(bin: string, args: string[], url: string) {
  const env = { ...process.env, DISTRIBUTED_LOCK_URL: url };
  const child = spawn(process.execPath, [bin, ...args], { env });
  const output = { stdout: '', stderr: '' };
  for (const name of ['stdout', 'stderr'] as const) {
    child[name].setEncoding('utf8').on('data', (text: string) => (output[name] += text));
  }
  onTestFinished(() => void child.kill('SIGKILL'));

  return {
    child,
    /** Resolves once every process that shares its output, the command's children too, is gone. */
    ended: once(child, 'close').then(([status]) => ({ status, ...output })),
    prints: (text: string) => expect.poll(() => output.stdout + output.stderr).toContain(text),
  };
}
