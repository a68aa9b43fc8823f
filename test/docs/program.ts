import { join } from 'node:path';
import ts from 'typescript';
import { ROOT } from '../package/manifest.js';

/**
 * One program of modules that exist only in memory, by name. They stand in the root of the
 * checkout, where the package's name resolves to its build.
 */
export function createProgram(modules: Record<string, string>) {
  const options: ts.CompilerOptions = {
    strict: true,
    skipLibCheck: true,
    experimentalDecorators: true,
    module: ts.ModuleKind.NodeNext,
    target: ts.ScriptTarget.ES2023,
    lib: ['lib.es2023.d.ts', 'lib.esnext.disposable.d.ts'],
    types: ['node'],
  };
  const texts = new Map(Object.entries(modules).map(([name, text]) => [join(ROOT, name), text]));
  const host = ts.createCompilerHost(options);
  host.readFile = (path) => texts.get(path) ?? ts.sys.readFile(path);
  const program = ts.createProgram([...texts.keys()], options, host);
  return { program, sourceOf: (name: string) => program.getSourceFile(join(ROOT, name))! };
}
