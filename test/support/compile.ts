import { symlinkSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { build } from 'esbuild';

const ROOT = join(import.meta.dirname, '../..');

/** Compiles a program that uses the sources in `root`, so that it starts quickly. Resolves to its file. */
export async function compile(program: string, directory: string, root = ROOT): Promise<string> {
  symlinkSync(join(ROOT, 'node_modules'), join(directory, 'node_modules'));
  writeFileSync(join(directory, 'package.json'), JSON.stringify({ type: 'module' }));
  await build({
    entryPoints: {
      program,
      // The second is found from where the first is, so both keep their places.
      'core/stall/thread': join(root, 'lib/core/stall/thread.ts'),
      'stall-thread': join(root, 'lib/stall-thread.ts'),
    },
    outdir: directory,
    bundle: true,
    // So that it loads only its own store and driver.
    splitting: true,
    packages: 'external',
    platform: 'node',
    format: 'esm',
    target: 'node20',
    keepNames: true,
    plugins: [
      {
        name: 'thread',
        setup: (plugin) =>
          plugin.onResolve({ filter: /stall\/thread\.js$/ }, () => {
            return { path: join(directory, 'core/stall/thread.js'), external: true };
          }),
      },
    ],
  });
  return join(directory, 'program.js');
}
