import { mkdtempSync, readFileSync, rmSync, symlinkSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join, resolve } from 'node:path';
import { Worker } from 'node:worker_threads';
import { build, type Plugin } from 'esbuild';
import type { Bug } from './bugs.js';

/** One thread's seeds. */
export interface Share {
  readonly from: number;
  readonly end: number;
  readonly step: number;
}

export interface Outcome {
  readonly seed: number;
  readonly violation: string | undefined;
  readonly counts: Record<string, number>;
}

export interface Search {
  readonly from: number;
  readonly count: number;
  readonly threads: number;
  /** Put into the code first. */
  readonly bug?: Bug;
  /** Hears of each seed, and says whether to go on. */
  report(outcome: Outcome): boolean;
}

/** Runs a range of seeds from a temporary bundle, which is twice as fast as the sources under tsx. */
export async function search(options: Search): Promise<void> {
  const { from, count, threads, bug } = options;
  const folder = mkdtempSync(join(tmpdir(), 'lock-simulation-'));
  try {
    symlinkSync(resolve('node_modules'), join(folder, 'node_modules'));
    const outfile = join(folder, 'seed-worker.mjs');
    await build({
      entryPoints: ['test/simulation/seed-worker.ts'],
      outfile,
      bundle: true,
      packages: 'external',
      platform: 'node',
      format: 'esm',
      plugins: bug ? [plant(bug)] : [],
    });
    const shares = Array.from({ length: threads }, (_, index) => ({
      from: from + index,
      end: from + count,
      step: threads,
    }));
    await Promise.all(shares.map((share) => runShare(outfile, share, options)));
  } finally {
    rmSync(folder, { recursive: true });
  }
}

function runShare(file: string, share: Share, options: Search): Promise<unknown> {
  const worker = new Worker(file, { workerData: share, execArgv: [] });
  let seed = share.from;
  let goesOn = true;
  const report = (outcome: Outcome): void => {
    seed += share.step;
    goesOn &&= options.report(outcome);
    if (!goesOn) void worker.terminate();
  };
  worker.on('message', report);
  worker.on('error', (error) =>
    report({ seed, violation: `No crash: ${String(error)}`, counts: {} }),
  );
  return new Promise((ended) => worker.on('exit', ended));
}

function plant({ name, file, right, wrong }: Bug): Plugin {
  const parts = readFileSync(file, 'utf8').split(right);
  if (parts.length !== 2) throw new Error(`"${name}" no longer fits ${file}. Update bugs.ts.`);
  const patched = { contents: parts.join(wrong), loader: 'ts' } as const;
  return {
    name: 'bug',
    setup: (bundler) =>
      bundler.onLoad({ filter: /\.ts$/ }, ({ path }) =>
        path === resolve(file) ? patched : undefined,
      ),
  };
}
