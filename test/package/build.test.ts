// What joining the sources into a few files could break, or let grow back.
import { readFileSync, statSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, it } from 'vitest';
import { ENTRIES, FORMATS } from '../../scripts/layout.js';
import { Folder } from './folder.js';
import { ROOT } from './manifest.js';

/** Each export, with its own name if it is a class or a function. */
const namesOf = (exports: Record<string, any>) =>
  Object.fromEntries(Object.entries(exports).map(([key, value]) => [key, value.name ?? null]));

describe.each(FORMATS)('the %s build', (format) => {
  const build = new Folder(join(ROOT, 'dist', format));
  const read = (file: string) => readFileSync(join(build.path, file), 'utf8');

  /** All that a file loads before it runs. */
  function importsOf(file: string, found = new Set<string>()): Set<string> {
    const imports = read(file).matchAll(
      /^(?:import |const \w+ = require|require).*"(\..+)"\)?;$/gm,
    );
    for (const [, path] of imports) {
      const imported = join(file, '..', path);
      if (!found.has(imported)) importsOf(imported, found.add(imported));
    }
    return found;
  }

  /** The paths of the modules that were joined into these files. */
  const sourcesOf = (files: Iterable<string>) =>
    [...files].flatMap((file) => read(file).match(/(?<=^\/\/ )(lib|node_modules)\/\S+$/gm) ?? []);
  const scripts = async () => (await build.files()).filter((file) => file.endsWith('.js'));

  it('exports just what the sources do, under the same class names', async () => {
    const load = format === 'esm' ? 'import' : 'require';
    const script = `
      const namesOf = ${namesOf.toString()};
      Promise.all([${ENTRIES.map((entry) => `${load}('./${entry}.js')`).join()}])
        .then((all) => console.log(JSON.stringify(all.map(namesOf))));`;
    const sources = await Promise.all(ENTRIES.map((entry) => import(`${ROOT}/lib/${entry}.ts`)));
    expect(JSON.parse(await build.run(process.execPath, '-e', script))).toEqual(
      sources.map(namesOf),
    );
  });

  it('has each module once, so that all entries share its state', async () => {
    const sources = sourcesOf(await scripts());
    expect(sources).toContain('lib/core/locker.ts');
    expect(sources.filter((source, index) => sources.indexOf(source) !== index)).toEqual([]);
  });

  it('has no files that import each other, where one would run before what it needs', async () => {
    expect((await scripts()).filter((file) => importsOf(file).has(file))).toEqual([]);
  });

  it('loads no remote store, test kit, telemetry or command with the main entry', () => {
    const sources = sourcesOf(['index.js', ...importsOf('index.js')]);
    const onDemand = /^lib\/(stores\/(redis|sql|zookeeper)|testing|otel|cli)\//;
    expect(sources).toContain('lib/core/locker.ts');
    expect(sources.filter((source) => onDemand.test(source))).toEqual([]);
  });

  it.each(['stall-thread.js', 'cli/main.js'])('starts %s without the Nest module', (program) => {
    const sources = sourcesOf([program, ...importsOf(program)]);
    expect(sources).toContain('lib/base/clock.ts');
    expect(sources.filter((source) => source.startsWith('lib/nest/'))).toEqual([]);
  });

  it('has the licence of each package that it copies code from', () => {
    const notices = read('THIRD-PARTY-LICENSES.md').split('\n## ').slice(1);
    expect(notices.map((notice) => notice.split(' ')[0])).toEqual([
      '@ungap/structured-clone',
      'ms',
      'valibot',
    ]);
    for (const notice of notices) expect(notice).toContain('Copyright');
  });

  it('stays within 70 files and 1 MB', async () => {
    const sizes = (await build.files()).map((file) => statSync(join(build.path, file)).size);
    expect(sizes.length).toBeLessThanOrEqual(70);
    expect(sizes.reduce((sum, size) => sum + size)).toBeLessThanOrEqual(1_000_000);
  });
});
