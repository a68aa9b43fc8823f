import { spawnSync } from 'node:child_process';
import { rm, symlink } from 'node:fs/promises';
import { join } from 'node:path';
import type * as Current from '../../lib/index.js';
import { Folder } from '../package/folder.js';
import { ROOT } from '../package/manifest.js';
import { scratchDirectory } from '../servers/server-process.js';

/** The commit of the latest release, which the current code has to work beside. */
export const RELEASE = 'f79016e';

/** Versions 0.2 and 0.1 no longer run beside this code, but what they stored has to open. */
export const SECOND_RELEASE = '374a5cb';
export const FIRST_RELEASE = 'f0b1293';

/** The part of the package that all versions have. */
export type Package = Pick<typeof Current, 'DistributedLockModule' | 'LockService'>;

/** A source archive or a shallow clone has not. In CI that throws, so that no test is skipped. */
export function hasHistory(commit = RELEASE): boolean {
  const { status } = spawnSync('git', ['cat-file', '-e', `${commit}^{commit}`], { cwd: ROOT });
  if (status === 0 || process.env['CI'] !== 'true') return status === 0;
  throw new Error(`The history lacks the release's commit ${commit}. Run git fetch --unshallow.`);
}

/** Copies a release's sources, and any other `paths` of it, from the history into a folder. */
export async function copyRelease(copy: Folder, commit = RELEASE, ...paths: string[]) {
  const sources = ['lib', 'package.json', 'tsconfig.json', ...paths];
  const archive = join(copy.path, 'source.tar');
  await new Folder(ROOT).run('git', 'archive', '-o', archive, commit, ...sources);
  await copy.run('tar', '-xf', archive);
}

/** Builds a release from the history, with the checkout's compiler, Nest and drivers. */
export async function buildRelease(commit = RELEASE): Promise<{
  release: Package;
  folder: string;
  remove: () => Promise<void>;
}> {
  const [checkout, copy] = [new Folder(ROOT), new Folder(scratchDirectory('release'))];
  const remove = () => rm(copy.path, { recursive: true, force: true });
  try {
    await copyRelease(copy, commit);
    await symlink(join(ROOT, 'node_modules'), join(copy.path, 'node_modules'));
    // Its types were checked when it was released, against the packages of that time.
    const flags = ['--noCheck', '--declaration', 'false'];
    await copy.run(checkout.bin('tsc'), '-p', 'lib/tsconfig.esm.json', ...flags);
    return {
      release: await import(join(copy.path, 'dist/esm/index.js')),
      folder: copy.path,
      remove,
    };
  } catch (error) {
    await remove();
    throw error;
  }
}
