import manifest from '../package.json' with { type: 'json' };

export const FORMATS = ['esm', 'cjs'] as const;
export type Format = (typeof FORMATS)[number];

/** What users import. A name is a file's path in `lib` and in each build, without its ending. */
export const ENTRIES = Object.values(manifest.exports).flatMap((target) =>
  typeof target === 'string' ? [] : target.import.replace(/^\.\/dist\/esm\/|\.js$/g, ''),
);

/** Files that are started by their paths. */
export const PROGRAMS = ['cli/main', 'cli/watchdog', 'stall-thread'];

const INSTALLED = Object.keys({ ...manifest.dependencies, ...manifest.peerDependencies });

/** Whether users have this module. The parts that we use of any other package are copied in. */
export function isExternal(id: string): boolean {
  return id.startsWith('node:') || INSTALLED.some((name) => `${id}/`.startsWith(`${name}/`));
}

/** A bundler's `input`. All are built together, so that they share one instance of each module. */
export function inputOf(names: string[], folder: string, ending: string): Record<string, string> {
  return Object.fromEntries(names.map((name) => [name, `${folder}/${name}${ending}`]));
}
