import { join } from 'node:path';
import ts from 'typescript';
import { expect, it } from 'vitest';

it('types let the decorators stand only on methods that return a promise or an Observable', () => {
  const program = ts.createProgram([join(import.meta.dirname, 'types.fixture.ts')], {
    strict: true,
    skipLibCheck: true,
    experimentalDecorators: true,
    module: ts.ModuleKind.NodeNext,
    target: ts.ScriptTarget.ESNext,
    types: ['node'],
  });
  const faults = program.getSemanticDiagnostics(
    program.getSourceFile(program.getRootFileNames()[0]),
  );
  expect(
    faults.map(({ messageText }) => ts.flattenDiagnosticMessageText(messageText, '\n')),
  ).toEqual([]);
});
