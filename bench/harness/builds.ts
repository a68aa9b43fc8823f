import { existsSync, realpathSync } from 'node:fs';
import { join } from 'node:path';
import type { Contender, Library } from '../suite.js';
import type { Selection } from './run-suite.js';

/** Another version of this library: a folder with its `package.json` and `dist/esm`. */
export interface Build {
  readonly name: string;
  readonly folder: string;
}

/** Reads `NAME=FOLDER`. */
export function parseBuild(text: string): Build {
  const [, name, folder] = /^([\w.-]+)=(.+)$/.exec(text) ?? [];
  if (!name || !folder) throw new RangeError('Write it as NAME=FOLDER, like parent=../parent.');
  if (!existsSync(join(folder, 'dist/esm/index.js'))) {
    throw new RangeError(`${folder} has no dist/esm. Run "npm run build:esm" there.`);
  }
  return { name, folder: realpathSync(folder) };
}

/** Gives each of our contenders a twin from every build, which runs right beside it. */
export function withBuilds(suite: Selection, builds: readonly Build[]): Selection {
  const withTwins = (contender: Contender): Contender[] =>
    contender.role === 'ours' && 'open' in contender
      ? [contender, ...builds.map((build) => twin(contender, build))]
      : [contender];
  return { ...suite, contenders: suite.contenders.flatMap(withTwins) };
}

function twin(ours: Library, { name, folder }: Build): Library {
  return {
    ...ours,
    name: `${ours.name}:${name}`,
    role: 'build',
    build: folder,
  };
}
