import { readdirSync, readFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { marked, type Token } from 'marked';
import { ROOT } from '../package/manifest.js';

/** The manual, as paths from the root of the checkout. */
export const PAGES = [
  'README.md',
  ...readdirSync(join(ROOT, 'docs'), { recursive: true, encoding: 'utf8' })
    .filter((name) => name.endsWith('.md'))
    .map((name) => `docs/${name}`),
];

/** A page's tokens of one type, however deep they are in lists and tables. */
export function tokensOf<Type extends string>(page: string, type: Type) {
  const found: Token[] = [];
  void marked.walkTokens(marked.lexer(readFileSync(join(ROOT, page), 'utf8')), (token) => {
    if (token.type === type) found.push(token);
  });
  return found as Extract<Token, { type: Type }>[];
}

/** A page's links within the checkout, each with its target as a path from the root. */
export function linksOf(page: string) {
  return [...tokensOf(page, 'link'), ...tokensOf(page, 'image')]
    .filter(({ href }) => !URL.canParse(href))
    .map(({ href }) => {
      const [path, anchor] = href.split('#');
      return { href, target: path ? join(dirname(page), path) : page, anchor };
    });
}
