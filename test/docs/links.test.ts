import { existsSync } from 'node:fs';
import { join } from 'node:path';
import GithubSlugger from 'github-slugger';
import { expect, it } from 'vitest';
import { ROOT } from '../package/manifest.js';
import { linksOf, PAGES, tokensOf } from './pages.js';

/** The anchors that GitHub gives a page's headings. */
function anchorsOf(page: string): string[] {
  const slugger = new GithubSlugger();
  return tokensOf(page, 'heading').map(({ text }) => slugger.slug(text));
}

it.each([...PAGES, 'sample-app/README.md'])('%s links to files and headings that exist', (page) => {
  const broken = linksOf(page).filter(
    ({ target, anchor }) =>
      !existsSync(join(ROOT, target)) || (anchor && !anchorsOf(target).includes(anchor)),
  );
  expect(broken.map(({ href }) => href)).toEqual([]);
});

it('the README links to every page', () => {
  const linked = ['README.md', ...linksOf('README.md').map(({ target }) => target)];
  expect(PAGES.filter((page) => !linked.includes(page))).toEqual([]);
});
