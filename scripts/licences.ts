import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import type { Plugin } from 'rolldown';

const PACKAGE_FOLDER = /^.*[\\/]node_modules[\\/](@[^\\/]+[\\/])?[^\\/]+/;

/** Puts beside each build the licences of the packages whose code was copied into it. */
export const licences: Plugin = {
  name: 'licences',
  generateBundle() {
    const folders = [...this.getModuleIds()].flatMap((id) => PACKAGE_FOLDER.exec(id)?.[0] ?? []);
    const notices = [...new Set(folders)].sort().map(noticeOf);
    const source = ['# Packages whose code is in this build', ...notices].join('\n\n');
    this.emitFile({ type: 'asset', fileName: 'THIRD-PARTY-LICENSES.md', source: `${source}\n` });
  },
};

function noticeOf(folder: string): string {
  const read = (file: string): string => readFileSync(join(folder, file), 'utf8').trim();
  const { name, version } = JSON.parse(read('package.json')) as { name: string; version: string };
  const file = readdirSync(folder).find((one) => /^licen[cs]e/i.test(one));
  if (!file) throw new Error(`${name} has no licence file, so its code cannot be copied.`);
  return `## ${name} ${version}\n\n${read(file)}`;
}
