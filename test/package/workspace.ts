import { existsSync } from 'node:fs';
import { cp, mkdir, mkdtemp, readdir, rm, symlink, writeFile } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { pathToFileURL } from 'node:url';
import { Folder } from './folder.js';
import { ENTRIES, manifest, ROOT } from './manifest.js';
import type { Stack } from './stacks.js';

/** A temporary directory outside the checkout, so that nothing resolves to its `node_modules`. */
export class Workspace extends Folder {
  static async create(): Promise<Workspace> {
    return new Workspace(await mkdtemp(join(tmpdir(), 'lock-package-')));
  }

  /** Packs the build. From a copy, as npm 10 runs `prepare` regardless, and others are reading `dist`. */
  async pack(): Promise<string> {
    const copy = await this.copyCheckout('packed');
    await symlink(join(ROOT, 'node_modules'), join(copy.path, 'node_modules'));
    await cp(join(ROOT, 'dist'), join(copy.path, 'dist'), { recursive: true });
    await copy.run('npm', 'pack', '--ignore-scripts');
    return join(copy.path, `${manifest.name}-${manifest.version}.tgz`);
  }

  /** The URL of a repository whose one commit is the working tree. */
  async commit(): Promise<string> {
    const copy = await this.copyCheckout('repository');
    const settings = ['user.name=test', 'user.email=test@example.invalid', 'commit.gpgSign=false'];
    await copy.run('git', 'init');
    await copy.run('git', 'add', '--all');
    await copy.run('git', ...settings.flatMap((one) => ['-c', one]), 'commit', '-nqm', 'Snapshot');
    return `git+${pathToFileURL(copy.path).href}`;
  }

  /** A fresh application with Nest, the package from `source`, and no driver. */
  async createApp(name: string, source: string, stack: Stack): Promise<Folder> {
    const app = this.below(name);
    await cp(join(import.meta.dirname, 'app'), app.path, { recursive: true });
    await writeFile(
      join(app.path, 'entries.ts'),
      ENTRIES.map((entry, index) => `export * as entry${index} from '${entry}';\n`).join(''),
    );
    await app.writeJson('package.json', { name, private: true, type: stack.type });
    await app.writeJson('tsconfig.json', {
      compilerOptions: {
        strict: true,
        // As in a new Nest project. An inferred type then needs a name that the application can import.
        declaration: true,
        experimentalDecorators: true,
        emitDecoratorMetadata: true,
        types: ['node'],
        outDir: 'dist',
        ...stack.compilerOptions,
      },
      files: ['main.ts', 'stall-main.ts', 'inferred.ts', 'entries.ts'],
    });
    const nest = ['common', 'core', 'testing'].map((part) => `@nestjs/${part}@${stack.nest}`);
    const packages = [source, ...nest, '@types/node@20', ...stack.packages];
    await app.run('npm', 'install', '--prefer-offline', '--no-audit', '--no-fund', ...packages);
    return app;
  }

  /** A directory of modules with just this one of the checkout's in it, which saves an install. */
  async lend(name: string): Promise<string> {
    const modules = await mkdtemp(join(this.path, 'modules-'));
    await symlink(join(ROOT, 'node_modules', name), join(modules, name));
    return modules;
  }

  /** A copy of a compiled application that has this one of the checkout's packages too. */
  async copyWith(app: Folder, name: string): Promise<Folder> {
    const copy = new Folder(await mkdtemp(join(this.path, `${name}-`)));
    const [from, to] = [join(app.path, 'node_modules'), join(copy.path, 'node_modules')];
    await mkdir(to);
    for (const linked of (await readdir(from)).filter((one) => one !== manifest.name)) {
      await symlink(join(from, linked), join(to, linked));
    }
    await symlink(join(ROOT, 'node_modules', name), join(to, name));
    for (const part of ['package.json', 'dist', `node_modules/${manifest.name}`]) {
      await cp(join(app.path, part), join(copy.path, part), { recursive: true });
    }
    return copy;
  }

  remove(): Promise<void> {
    return rm(this.path, { recursive: true, force: true });
  }

  private async copyCheckout(name: string): Promise<Folder> {
    const copy = this.below(name);
    const listed = await new Folder(ROOT).run('git', 'ls-files', '-zco', '--exclude-standard');
    // A file that is deleted but not yet staged is still listed.
    const files = listed.split('\0').filter((file) => file && existsSync(join(ROOT, file)));
    await Promise.all(files.map((file) => cp(join(ROOT, file), join(copy.path, file))));
    return copy;
  }
}
