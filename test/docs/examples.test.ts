import ts from 'typescript';
import { expect, it } from 'vitest';
import { PAGES, tokensOf } from './pages.js';
import { createProgram } from './program.js';

const examples = PAGES.flatMap((page) =>
  tokensOf(page, 'code')
    .filter(({ lang }) => lang === 'ts' || lang === 'typescript')
    .map(({ text }, index) => ({ page, number: index + 1, text, file: `${page}.${index}.ts` })),
);

const { program, sourceOf } = createProgram({
  ...Object.fromEntries(examples.map(({ file, text }) => [file, text])),
  'wrong.ts': `import { Locked } from 'nestjs-distributed-lock'; Locked('key', { wiat: 0 });`,
});

function errorsIn(file: string): string[] {
  const source = sourceOf(file);
  return [
    ...program.getSyntacticDiagnostics(source),
    ...program.getSemanticDiagnostics(source),
  ].map(
    ({ start = 0, messageText }) =>
      `line ${source.getLineAndCharacterOfPosition(start).line + 1}: ${ts.flattenDiagnosticMessageText(messageText, '\n')}`,
  );
}

it.each(examples)('example $number of $page compiles against the built package', ({ file }) => {
  expect(errorsIn(file)).toEqual([]);
});

it('an example with a mistyped option would not', () => {
  expect(errorsIn('wrong.ts')).toEqual([expect.stringContaining(`'wiat' does not exist`)]);
});
