import { join } from 'node:path';
import { promisify } from 'node:util';
import { build } from 'esbuild';
import webpack from 'webpack';
import type { Folder } from './folder.js';
import type { Stack } from './stacks.js';

interface Job {
  /** The compiled application's main file. */
  readonly entry: string;
  /** One more directory in which to look for packages. */
  readonly modules: string;
  readonly out: Folder;
  readonly type: Stack['type'];
}

/** What Nest itself loads on demand, and every bundled application has to leave out. */
const NEST_OPTIONALS = [
  '@nestjs/microservices',
  '@nestjs/platform-express',
  '@nestjs/websockets',
  'class-transformer',
  'class-validator',
];

/** Each resolves to the bundle's main file. Only Nest's own imports get special treatment. */
export const BUNDLERS = {
  async esbuild({ entry, modules, out, type }: Job): Promise<string> {
    const outfile = join(out.path, type === 'module' ? 'main.mjs' : 'main.cjs');
    const moduleFormat = {
      format: 'esm',
      banner: {
        js: `const require = (await import('node:module')).createRequire(import.meta.url);`,
      },
    } as const;
    await build({
      entryPoints: [entry],
      outfile,
      bundle: true,
      platform: 'node',
      nodePaths: [modules],
      logLevel: 'silent',
      ...(type === 'module' && moduleFormat),
      plugins: [
        {
          name: 'nest',
          setup: (plugin) =>
            plugin.onResolve({ filter: /^(@nestjs\/|class-)/ }, ({ path, importer }) => {
              return isNestOptional(path, importer) ? { external: true } : undefined;
            }),
        },
      ],
    });
    return outfile;
  },

  async webpack({ entry, modules, out }: Job): Promise<string> {
    const stats = await promisify<webpack.Configuration, webpack.Stats | undefined>(webpack)({
      entry,
      mode: 'none',
      target: 'node',
      output: { path: out.path, filename: 'main.js' },
      resolve: { modules: ['node_modules', modules] },
      plugins: [new webpack.IgnorePlugin({ checkResource: isNestOptional })],
    });
    if (stats?.hasErrors()) throw new Error(stats.toString('errors-only'));
    return join(out.path, 'main.js');
  },
};

/** As `nest build --webpack` does it: the application's own files in one, and its packages left out. */
export async function bundleLikeNest(app: Folder, entry: string): Promise<string> {
  const stats = await promisify<webpack.Configuration, webpack.Stats | undefined>(webpack)({
    entry: join(app.path, entry),
    mode: 'none',
    target: 'node',
    output: { path: app.path, filename: 'bundle.js' },
    externalsType: 'commonjs',
    externals: /^[^./]/,
  });
  if (stats?.hasErrors()) throw new Error(stats.toString('errors-only'));
  return 'bundle.js';
}

function isNestOptional(request: string, importer: string): boolean {
  return (
    importer.includes('/node_modules/@nestjs/') &&
    NEST_OPTIONALS.some((name) => request.startsWith(name))
  );
}
