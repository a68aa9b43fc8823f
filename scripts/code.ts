// Node spends longer on finding and linking a module than on reading it, so lib is joined into a
// few files. They stay readable: nothing is minified, and a comment marks where each source begins.
import { writeFileSync } from 'node:fs';
import { relative, resolve } from 'node:path';
import { type OutputOptions, type PreRenderedChunk, rolldown } from 'rolldown';
import { ENTRIES, type Format, inputOf, isExternal, PROGRAMS } from './layout.js';
import { licences } from './licences.js';

/** It finds the thread's program from its own path, by which it also sees that a user bundled it. */
const THREAD_STARTER = 'core/stall/thread';
const MANY_MODULES = 10;

const OUTPUT: OutputOptions = {
  chunkFileNames: (chunk) =>
    chunk.name === THREAD_STARTER ? '[name].js' : `chunks/${nameOf(chunk)}.js`,
  codeSplitting: {
    groups: [{ name: THREAD_STARTER, test: (id) => id === resolve(`lib/${THREAD_STARTER}.ts`) }],
  },
  // Nest, error messages and stack traces show the names of classes and functions.
  keepNames: true,
  minifyInternalExports: false,
  // Editors read these from the declarations.
  comments: { jsdoc: false },
  // Jest has no `import()` in CommonJS.
  dynamicImportInCjs: false,
  strict: true,
  esModule: true,
};

export async function bundleCode(formats: Format[]): Promise<void> {
  await using bundle = await rolldown({
    input: inputOf([...ENTRIES, ...PROGRAMS], 'lib', '.ts'),
    platform: 'node',
    tsconfig: 'lib/tsconfig.esm.json',
    external: isExternal,
    plugins: [licences],
    // A warning, such as of an import that was not found, means a broken build.
    onLog: (level, log, handle) => handle(level === 'warn' ? 'error' : level, log),
    checks: { pluginTimings: false },
  });
  for (const format of formats) await bundle.write({ ...OUTPUT, format, dir: `dist/${format}` });
  if (formats.includes('cjs')) writeFileSync('dist/cjs/package.json', '{ "type": "commonjs" }\n');
}

/** The bundler names a chunk after its last module. A large one gets the name of its main folder. */
function nameOf({ name, moduleIds }: PreRenderedChunk): string {
  if (moduleIds.length < MANY_MODULES) return name;
  const folders = moduleIds.map(
    (id) =>
      relative('lib', id)
        .replace(/^stores./, '')
        .split(/[\\/]/)[0]!,
  );
  const share = (folder: string): number => folders.filter((one) => one === folder).length;
  return folders.reduce((main, folder) => (share(folder) > share(main) ? folder : main));
}
