import { join } from 'node:path';
import ts from 'typescript';
import { expect, it } from 'vitest';
import { ENTRIES, ROOT } from '../package/manifest.js';
import { createProgram } from './program.js';

const fileOf = (entry: string) => `${entry.replace('/', '.')}.ts`;
const { program, sourceOf } = createProgram(
  Object.fromEntries(ENTRIES.map((entry) => [fileOf(entry), `export * from '${entry}';`])),
);
const checker = program.getTypeChecker();

/** Whether the package declares it, and users can reach it. */
function isOurs({ declarations = [] }: ts.Symbol): boolean {
  return declarations.some(
    (declaration) =>
      declaration.getSourceFile().fileName.startsWith(join(ROOT, 'dist')) &&
      !ts.isPrivateIdentifier(ts.getNameOfDeclaration(declaration) ?? declaration) &&
      !(ts.getCombinedModifierFlags(declaration) & ts.ModifierFlags.NonPublicAccessibilityModifier),
  );
}

/** Static, own and inherited members, and those of each alternative of a union. */
function membersOf(symbol: ts.Symbol): ts.Symbol[] {
  const declared = checker.getDeclaredTypeOfSymbol(symbol);
  const types = [
    checker.getTypeOfSymbol(symbol),
    ...(declared.isUnion() ? declared.types : [declared]),
  ];
  return types.flatMap((type) => type.getProperties()).filter(isOurs);
}

/** As an editor sees it, so a member may inherit the comment of the one that it implements. */
function hasComment(symbol: ts.Symbol): boolean {
  return symbol.getDocumentationComment(checker).length + symbol.getJsDocTags(checker).length > 0;
}

it.each(ENTRIES)('every name of %s, and each of its members, has a doc comment', (entry) => {
  const names = checker.getExportsOfModule(checker.getSymbolAtLocation(sourceOf(fileOf(entry)))!);
  const bare = names.flatMap((name) => {
    const symbol = name.flags & ts.SymbolFlags.Alias ? checker.getAliasedSymbol(name) : name;
    return [symbol, ...membersOf(symbol)]
      .filter((one) => !hasComment(one))
      .map((one) => (one === symbol ? name.name : `${name.name}.${one.name}`));
  });
  expect(names).not.toEqual([]);
  expect([...new Set(bare)]).toEqual([]);
});
