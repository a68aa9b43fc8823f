import { execFile } from 'node:child_process';
import { readdir, writeFile } from 'node:fs/promises';
import { join, relative } from 'node:path';

/** Without what vitest, a git hook or the user's shell set, which would point back at the checkout. */
const env = Object.fromEntries(
  Object.entries(process.env).filter(
    ([name]) =>
      !/^(NODE_(PATH|ENV)|GIT_(DIR|INDEX_FILE|WORK_TREE)|DISTRIBUTED_LOCK_URL)$/.test(name),
  ),
);

/** A directory to run commands in. */
export class Folder {
  constructor(readonly path: string) {}

  /** Resolves however the command ends. */
  attempt(command: string, ...args: string[]) {
    return new Promise<{ status: unknown; stdout: string; output: string }>((resolve) => {
      execFile(command, args, { cwd: this.path, env }, (error, stdout, stderr) => {
        resolve({
          status: error ? (error.code ?? error.signal) : 0,
          stdout,
          output: stdout + stderr,
        });
      });
    });
  }

  /** Resolves to the standard output of a command that has to succeed. */
  async run(command: string, ...args: string[]): Promise<string> {
    const { status, stdout, output } = await this.attempt(command, ...args);
    if (status === 0) return stdout;
    throw new Error(`${command} ${args.join(' ')} ended with ${String(status)}:\n${output}`);
  }

  /** The path of a command that a package installed here. */
  bin(name: string): string {
    return join(this.path, 'node_modules/.bin', name);
  }

  writeJson(name: string, value: object): Promise<void> {
    return writeFile(join(this.path, name), JSON.stringify(value));
  }

  /** Every file below, sorted. */
  async files(): Promise<string[]> {
    const entries = await readdir(this.path, { recursive: true, withFileTypes: true });
    return entries
      .filter((entry) => entry.isFile())
      .map(({ parentPath, name }) => relative(this.path, join(parentPath, name)))
      .sort();
  }

  below(path: string): Folder {
    return new Folder(join(this.path, path));
  }
}
