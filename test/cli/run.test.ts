import { once } from 'node:events';
import { appendFileSync, readFileSync, rmSync } from 'node:fs';
import { hostname } from 'node:os';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { describe, expect, it, onTestFinished } from 'vitest';
import { redisCommand } from '../servers/redis.js';
import { scratchDirectory } from '../servers/server-process.js';
import { FaultyProxy } from '../support/proxy.js';
import { useCli } from './cli-fixture.js';

const { cli, app, port } = useCli();
const sh = (script: string) => ['--', 'sh', '-c', script];

describe('run', () => {
  it('holds the key for the command, and passes on its input, words, token and status', async () => {
    const locks = await app();
    const script = 'echo "$DISTRIBUTED_LOCK_KEY $DISTRIBUTED_LOCK_TOKEN $1"; read line; exit $line';
    const run = cli(['run', 'job', '--shared', ...sh(script), 'sh', '--json $HOME']);
    await run.prints('\n');
    const [holder] = (await locks.inspect('job')).holders;

    run.child.stdin.end('7\n');

    const stdout = `job ${holder.fencingToken} --json $HOME\n`;
    expect(await run.ended).toEqual({ status: 7, stdout, stderr: '' });
    expect(holder).toMatchObject({ pid: run.child.pid, mode: 'shared' });
    expect(await locks.list('job')).toEqual([]);
  });

  it('says whom it waits for, and starts, gives up or is interrupted cleanly', async () => {
    const locks = await app();
    const lock = await locks.acquire('queue');
    const holder = `"queue", held by pid ${process.pid} on ${hostname()} since`;
    const [patient, interrupted, hasty] = [[], [], ['--wait', '0']].map((flags) =>
      cli(['run', 'queue', ...flags, '--', 'echo', 'ran']),
    );
    await patient.prints(`Waiting for ${holder}`);
    await interrupted.prints('Waiting for');

    interrupted.child.kill('SIGINT');

    expect(await interrupted.ended).toMatchObject({ status: 130, stdout: '' });
    expect(await hasty.ended).toMatchObject({ status: 75, stdout: '' });
    await hasty.prints(`Gave up waiting for ${holder}`);
    expect((await locks.inspect('queue')).waiters).toMatchObject([{ pid: patient.child.pid }]);
    await lock.release();
    expect(await patient.ended).toMatchObject({ status: 0, stdout: 'ran\n' });
  });

  it("passes a signal to the command's children, and keeps the lock until they are done", async () => {
    const locks = await app();
    const child = `trap 'echo tidying; read line <&3; exit' TERM; echo up; while :; do sleep 0.05; done`;
    const run = cli(['run', 'tidy', '--limit', '2', ...sh(`exec 3<&0; (${child}) & wait`)]);
    await run.prints('up');

    run.child.kill('SIGTSTP');
    await run.prints('Not suspending');
    run.child.kill('SIGTERM');

    await run.prints('tidying');
    await run.prints('Keeping the lock');
    expect((await locks.inspect('tidy')).holders).toMatchObject([{ limit: 2 }]);
    run.child.stdin.end('\n');
    expect((await run.ended).status).toBe(143);
    expect(await locks.list('tidy')).toEqual([]);
  });

  it("gives the command's status when a service manager signals every process at once", async () => {
    const script = `trap 'read line; exit 7' TERM; echo $PPID >&2; while :; do sleep 0.05; done`;
    const run = cli(['run', 'service', ...sh(script)]);
    const [watchdog] = await once(run.child.stderr, 'data');

    process.kill(Number(watchdog), 'SIGTERM');
    run.child.kill('SIGTERM');
    run.child.stdin.end('\n');

    expect((await run.ended).status).toBe(7);
  });

  it.each(['SIGINT', 'SIGKILL'] as const)(
    'leaves no process and runs nothing when %s ends its wait',
    async (signal) => {
      await (await app()).acquire(signal);
      const run = cli(['run', signal, '--', 'echo', 'ran']);
      await run.prints('Waiting for');

      run.child.kill(signal);

      expect((await run.ended).stdout).toBe('');
    },
  );

  it('waits neither for a daemon nor for a dead process that nobody reaps', async () => {
    const daemon = '(sleep 0.1 & exec setsid sleep 600) >/dev/null 2>&1 & echo $!';

    const { status, stdout } = await cli(['run', 'daemon', ...sh(daemon)]).ended;

    expect(status).toBe(0);
    expect(process.kill(Number.parseInt(stdout))).toBe(true);
  });

  it('frees the key when the command cannot start', async () => {
    const [missing, unfit] = await Promise.all(
      ['./no-such-command', './package.json'].map((file) => cli(['run', 'bad', '--', file]).ended),
    );

    expect([missing.status, unfit.status]).toEqual([127, 126]);
    expect(missing.stderr).toContain('Command not found: "./no-such-command"');
    expect(await (await app()).list('bad')).toEqual([]);
  });
});

describe('a command that outlives SIGTERM is dead, with its children, before the next holder', () => {
  /** Starts a command whose child keeps writing to a file, which the next holder also writes to. */
  async function startStubborn(key: string, url?: string) {
    const directory = scratchDirectory('run');
    onTestFinished(() => rmSync(directory, { recursive: true }));
    const file = join(directory, 'log');
    const loop = `while echo old >> '${file}'; do sleep 0.005; done`;
    const script = `(trap 'echo warned' TERM; echo up; ${loop}) & wait`;
    const run = cli(['run', key, '--ttl', '2000', ...sh(script)], { url });
    await run.prints('up');

    const locks = await app();
    const takeOver = () => locks.withLock(key, () => appendFileSync(file, 'new\n'));
    const lastWriter = () => readFileSync(file, 'utf8').trimEnd().split('\n').at(-1);
    return { run, locks, takeOver, lastWriter };
  }

  it('when the key is released by force', async () => {
    const { run, locks, takeOver, lastWriter } = await startStubborn('forced');

    await Promise.all([takeOver(), locks.forceRelease('forced')]);

    const { status, stdout, stderr } = await run.ended;
    expect([status, stdout, lastWriter()]).toEqual([76, 'up\nwarned\n', 'new']);
    expect(stderr).toContain('"forced" was lost: it was released by force');
  });

  it('when the link to the store goes silent', async () => {
    const proxy = await FaultyProxy.to(port());
    onTestFinished(() => proxy.stop());
    const url = `redis://127.0.0.1:${proxy.port}`;
    const { run, takeOver, lastWriter } = await startStubborn('silent', url);

    proxy.silence();
    await takeOver();

    const { status, stderr } = await run.ended;
    expect([status, lastWriter()]).toEqual([76, 'new']);
    expect(stderr).toContain('its lease ran out');
  });

  it('when run itself is killed', async () => {
    const { run, takeOver, lastWriter } = await startStubborn('killed');

    run.child.kill('SIGKILL');
    await takeOver();

    expect([(await run.ended).stdout, lastWriter()]).toEqual(['up\nwarned\n', 'new']);
  });

  it('when run itself is frozen', async () => {
    const { run, takeOver, lastWriter } = await startStubborn('frozen');

    run.child.kill('SIGSTOP');
    await takeOver();
    // Time for a survivor to write again, before run wakes up and kills it.
    await sleep(200);
    run.child.kill('SIGCONT');

    expect([(await run.ended).status, lastWriter()]).toEqual([76, 'new']);
  });

  it('or at once, unwarned, when the store has lost the ticket', async () => {
    const { run } = await startStubborn('wiped');

    await redisCommand({ port: port() }, 'FLUSHALL');

    expect(await run.ended).toMatchObject({ status: 76, stdout: 'up\n' });
  });
});
