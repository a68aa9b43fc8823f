import { join } from 'node:path';
import manifest from '../../package.json' with { type: 'json' };

export { manifest };

/** The checkout. */
export const ROOT = join(import.meta.dirname, '../..');

/** What users can import code from. */
export const ENTRIES = Object.keys(manifest.exports)
  .filter((path) => path !== './package.json')
  .map((path) => manifest.name + path.slice(1));
