import { execFile } from 'node:child_process';
import { fileURLToPath } from 'node:url';
import { promisify } from 'node:util';
import pMap from 'p-map';
import { median } from 'simple-statistics';
import { figure } from '../report/markdown.js';
import type { Probe } from '../suite.js';
import { keysUpTo, timed, withLocks } from './tools.js';

const CLI = fileURLToPath(new URL('../../dist/esm/cli/main.js', import.meta.url));

export const LISTING: Probe = {
  name: 'list',
  title: 'Listing 100,000 locks',
  wide: true,
  // The long lease keeps renewals out of the figure.
  measure: (url) =>
    withLocks({ store: url, ttl: 120_000 }, async (locks) => {
      const held = await pMap(keysUpTo(100_000), (key) => locks.acquire(key), {
        concurrency: 1000,
      });
      let listed = 0;
      const time = await timed(async () => (listed = (await locks.list()).length));
      if (listed !== held.length) throw new Error(`Listed ${listed} of ${held.length} locks.`);
      await pMap(held, (lock) => lock.release(), { concurrency: 1000 });
      return { '`list()`': `${figure(time)} ms` };
    }),
};

export const COMMAND_LINE: Probe = {
  name: 'cli',
  title: 'The command line',
  wide: true,
  async measure(url) {
    const run = [CLI, 'run', '--store', url, 'key', '--', 'true'];
    return {
      '`run KEY -- true`': await timeNode(run),
      'Node starting and doing nothing': await timeNode(['--eval', '']),
    };
  },
};

async function timeNode(args: string[]): Promise<string> {
  const times: number[] = [];
  while (times.length < 5)
    times.push(await timed(() => promisify(execFile)(process.execPath, args)));
  return `${figure(median(times))} ms`;
}
