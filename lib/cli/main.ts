#!/usr/bin/env node
import { Command, CommanderError, InvalidArgumentError } from 'commander';
import * as v from 'valibot';
import { duration } from '../base/parse-options.js';
import { quote } from '../base/text.js';
import type { Locker } from '../core/locker.js';
import { Once } from '../patterns/once/once.js';
import { forceRelease } from '../patterns/reservations/force-release.js';
import { EXIT, exitStatusOf } from './exit-status.js';
import { type StoreFlags, withLocker } from './open-locker.js';
import { printable, say, toJson, toTable } from './output.js';
import { run, type RunFlags } from './run.js';

type Query = (locker: Locker, argument: string) => Promise<[data: unknown, text: string]>;

const program = new Command('nestjs-distributed-lock')
  .description('Shows and releases distributed locks, and runs commands under them.')
  .option('--store <url>', 'the lock store (default: the variable DISTRIBUTED_LOCK_URL)')
  .option('--namespace <name>', `the application's namespace (default: "lock")`)
  .configureHelp({ showGlobalOptions: true })
  .configureOutput({ outputError: (text, write) => write(printable(hideUrl(text))) })
  .showHelpAfterError()
  .exitOverride();

query('list', 'show the holders and waiters of every key', async (locker, prefix) => {
  const locks = await locker.list(prefix);
  const none = `No locks${prefix && ` start with ${quote(prefix)}`}${inNamespace()}`;
  return [locks, toTable(locks) ?? none];
}).argument('[prefix]', 'only keys that start with this', '');

query('inspect', 'show the holders and waiters of one key', async (locker, key) => {
  const lock = await new Once(locker).inspect(key);
  const kept = '\nA result of "once" is kept for it, until it expires or you run "forget".';
  return [lock, (toTable([lock]) ?? notHeld(key)) + (lock.resultKept ? kept : '')];
}).argument('<key>');

query('release', 'take a key from its holders, who are told first', async (locker, key) => {
  const released = await forceRelease(locker, key);
  const done = `Released ${quote(key)}. It is free once its holders let go, or their leases end.`;
  return [{ key, released }, released ? done : notHeld(key)];
}).argument('<key>');

query('forget', 'drop the result that "once" keeps for a key', async (locker, key) => {
  const forgotten = await new Once(locker).forget(key);
  const none = `No result is kept for ${quote(key)}${inNamespace()}`;
  return [{ key, forgotten }, forgotten ? `Forgot ${quote(key)}.` : none];
}).argument('<key>');

program
  .command('run')
  .description('run a command while holding a key, and stop it if the lock is lost')
  .usage('[options] <key> -- <command...>')
  .argument('<key>')
  .argument('<command...>')
  .option('--wait <time>', 'give up after this long; 0 asks once (default: no limit)', toTime)
  .option('--ttl <time>', 'how long a crash blocks the key (default: 10s)', toTime)
  .option('--note <text>', 'say why, to whoever inspects the key')
  .option('--shared', 'hold the key together with other readers')
  .option('--limit <holders>', 'hold one of this many places', toNumber)
  .action(async (key: string, words: string[], _: unknown, command: Command) => {
    const flags = command.optsWithGlobals<RunFlags>();
    // Otherwise a --namespace meant for the command would quietly pick another lock.
    const separator = process.argv.indexOf('--');
    if (separator < 0 || process.argv.length - separator <= words.length) {
      command.error('error: put "--" between the key and the command');
    }
    if (flags.shared && flags.limit !== undefined) {
      command.error('error: use --shared for a read lock or --limit for a semaphore, not both');
    }
    process.exitCode = await run(key, words, flags);
  });

program.parseAsync().catch((error: unknown) => {
  if (error instanceof CommanderError) {
    process.exitCode = error.exitCode && EXIT.usage;
  } else {
    process.exitCode = exitStatusOf(error);
    say((error as Error).message);
  }
});

/** Declares a command that prints its outcome as text or, with --json, as data. */
function query(name: string, description: string, work: Query): Command {
  return program
    .command(name)
    .description(description)
    .option('--json', 'print JSON')
    .action(async (argument: string, { json }: { json?: boolean }) => {
      const [data, text] = await withLocker(program.opts(), (locker) => work(locker, argument));
      console.log(json ? toJson(data) : text);
    });
}

function toNumber(text: string): number {
  const number = Number(text);
  if (text.trim() !== '' && number >= 0) return number;
  throw new InvalidArgumentError('Give a number with no sign, such as 3.');
}

function toTime(text: string): number {
  const time = v.safeParse(duration(0), text.trim() === 'Infinity' ? Infinity : text);
  if (time.success) return time.output;
  throw new InvalidArgumentError('Give a time such as 30s, or milliseconds such as 30000.');
}

function notHeld(key: string): string {
  return `Nobody holds ${quote(key)}${inNamespace()}`;
}

/** A forgotten --namespace is the likeliest reason for finding nothing. */
function inNamespace(): string {
  const { namespace = 'lock' } = program.opts<StoreFlags>();
  return ` in the namespace ${quote(namespace)}.`;
}

/** Usage errors quote the argument, which may be a misplaced URL with a password anywhere in it. */
function hideUrl(text: string): string {
  return text.replace(/:\/\/.*'/s, "://***'");
}
