import { existsSync } from 'node:fs';
import { dirname, join } from 'node:path';
import GithubSlugger from 'github-slugger';
import { expect, it } from 'vitest';
import { ROOT } from '../package/manifest.js';
import { PAGES, tokensOf } from './pages.js';

/** The anchors that GitHub gives a page's headings. */
function anchorsOf(page: string): string[] {
  const slugger = new GithubSlugger();
  return tokensOf(page, 'heading').map(({ text }) => slugger.slug(text));
}

function linksOf(page: string) {
  return [...tokensOf(page, 'link'), ...tokensOf(page, 'image')]
    .filter(({ href }) => !URL.canParse(href))
    .map(({ href }) => {
      const [path, anchor] = href.split('#');
      return { href, target: path ? join(dirname(page), path) : page, anchor };
    });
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
