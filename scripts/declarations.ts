import { execFileSync } from 'node:child_process';
import { rmSync } from 'node:fs';
import { createRequire } from 'node:module';
import { rollup } from 'rollup';
import { dts } from 'rollup-plugin-dts';
import { ENTRIES, type Format, inputOf, isExternal } from './layout.js';

/** One file for each source. The API check reads these too. */
const EMITTED = 'build/types';

/** It checks no types, which would take twice as long. `npm run typecheck` does that. */
export function emitDeclarations(): void {
  rmSync(EMITTED, { recursive: true, force: true });
  const tsc = createRequire(import.meta.url).resolve('typescript/bin/tsc');
  const flags = ['--emitDeclarationOnly', '--noCheck', '--outDir', EMITTED];
  execFileSync(process.execPath, [tsc, '-p', 'lib/tsconfig.esm.json', ...flags], {
    stdio: 'inherit',
  });
}

/**
 * Keeps only the declarations that an entry point reaches. Each build has its own, as the kind of
 * module that they are decides whether they can import Nest's.
 */
export async function bundleDeclarations(formats: Format[]): Promise<void> {
  const bundle = await rollup({
    input: inputOf(ENTRIES, EMITTED, '.d.ts'),
    external: isExternal,
    plugins: [dts()],
    onLog(level, log, handle) {
      // Some types have no public name on purpose. test/api/unnamed.d.ts lists them.
      if (log.message.includes('private shared type exports')) return;
      handle(level === 'warn' ? 'error' : level, log);
    },
  });
  for (const format of formats) {
    await bundle.write({
      dir: `dist/${format}`,
      chunkFileNames: ({ name }) => `types/${name.replace(/\.d$/, '')}.d.ts`,
      minifyInternalExports: false,
    });
  }
  await bundle.close();
}
