import { mkdirSync } from 'node:fs';
import { join } from 'node:path';
import { Folder } from '../package/folder.js';
import { copyRelease, RELEASE } from '../release/released.js';
import { compile } from '../support/compile.js';

/** The workers' files. They are compiled once, as a run starts hundreds of workers. */
export interface Programs {
  readonly current: string;
  /** The release's own worker, which writes the same history, if the run has such workers. */
  readonly released: string | undefined;
}

export async function compilePrograms(directory: string, withRelease: boolean): Promise<Programs> {
  return {
    current: await compile(join(import.meta.dirname, 'worker.ts'), directory),
    released: withRelease ? await compileReleased(join(directory, 'release')) : undefined,
  };
}

async function compileReleased(directory: string): Promise<string> {
  const sources = join(directory, 'sources');
  mkdirSync(sources, { recursive: true });
  await copyRelease(new Folder(sources), RELEASE, 'test/chaos');
  return compile(join(sources, 'test/chaos/worker.ts'), directory, sources);
}
