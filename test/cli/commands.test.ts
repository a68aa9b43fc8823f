import { mkdtempSync, rmSync, symlinkSync } from 'node:fs';
import { hostname, tmpdir } from 'node:os';
import { join } from 'node:path';
import fc from 'fast-check';
import { describe, expect, it, onTestFinished } from 'vitest';
import { toJson, toTable } from '../../lib/cli/output.js';
import type { LockInfo } from '../../lib/index.js';
import { FaultyProxy } from '../support/proxy.js';
import { Once } from '../../lib/patterns/once/once.js';
import { binOf, useCli } from './cli-fixture.js';

const { cli, app, port } = useCli();

describe('list and inspect', () => {
  it('show the holders and waiters of the keys with a prefix', async () => {
    const [first, second] = [await app(), await app()];
    const lock = await first.acquire('stock:1', first.settings({ label: 'sale', note: { id: 7 } }));
    await first.acquire('stock:2', first.settings({ limit: 3 }));
    await first.acquire('other');
    second.acquire('stock:1').catch(() => {});
    await expect.poll(async () => (await second.inspect('stock:1')).holders[0].label).toBe('sale');

    const { status, stdout } = await cli(['list', 'stock:']).ended;

    const who = [hostname(), String(process.pid), expect.stringMatching(/^\d{4}-.*Z$/)];
    const held = expect.stringMatching(/^held=\d+\.\ds$/);
    const details = [held, 'waiting=1', 'label=sale', 'note={"id":7}'];
    const lines = stdout.trimEnd().split('\n');
    expect(status).toBe(0);
    expect(lines.map((line) => line.split(/ +/))).toEqual([
      ['STATE', 'MODE', 'HOST', 'PID', 'SINCE', 'TOKEN', 'KEY'],
      ['holding', 'exclusive', ...who, String(lock.fencingToken), 'stock:1', ...details],
      ['waiting', 'exclusive', ...who, '-', 'stock:1'],
      ['holding', 'semaphore(3)', ...who, expect.stringMatching(/^\d+$/), 'stock:2', held],
    ]);
  });

  it('print JSON with the exact token, from the namespace that is asked for', async () => {
    const lock = await (await app({ namespace: 'shop' })).acquire('cart');

    const [found, elsewhere] = await Promise.all([
      cli(['--namespace', 'shop', 'inspect', 'cart', '--json']).ended,
      cli(['inspect', 'cart']).ended,
    ]);

    expect(JSON.parse(found.stdout)).toMatchObject({
      key: 'cart',
      holders: [{ pid: process.pid, fencingToken: String(lock.fencingToken) }],
      waiters: [],
    });
    expect(elsewhere.stdout).toBe('Nobody holds "cart" in the namespace "lock".\n');
  });

  it('show control characters in keys and host names as text', () => {
    const unit = fc.constantFrom(...'a "\\\n\r\0\x1b\x7f\x9b\u202e\u2028é'.split(''));
    const text = fc.string({ unit, minLength: 1 });
    const steering = /[\p{Cc}\p{Bidi_Control}\u2028]/u;
    const property = fc.property(text, text, (key, host) => {
      const ticket = { host, pid: 1, since: new Date(0), fencingToken: 1n, revoked: false };
      const holder = { ...ticket, mode: 'shared', label: key, note: { host } } as const;
      const lock: LockInfo = { key, holders: [holder], waiters: [], waiting: 0 };

      const [, row, ...forged] = toTable([lock])!.split('\n');
      expect(forged).toEqual([]);
      expect(row + toJson(lock)).not.toMatch(steering);
      expect(JSON.parse(toJson(lock))).toMatchObject({ key, holders: [{ host }] });
    });
    fc.assert(property, { seed: 1 });
  });
});

it('forget drops a kept result, and says when there is none', async () => {
  const locker = await app();
  const once = (result: string) =>
    new Once(locker).run('hook', () => result, locker.settings({}), { keep: 60_000 });
  await once('first');
  expect((await cli(['inspect', 'hook']).ended).stdout).toContain('A result of "once" is kept');
  expect((await cli(['forget', 'hook']).ended).stdout).toBe('Forgot "hook".\n');
  expect((await cli(['forget', 'hook']).ended).stdout).toContain('No result is kept');
  expect(await once('second')).toBe('second');
});

describe('release', () => {
  it('tells the holder, and lets nobody in until it has let go', async () => {
    const [holder, next] = [await app(), await app()];
    const lock = await holder.acquire('stuck');

    const { status, stdout } = await cli(['release', 'stuck', '--json']).ended;

    expect([status, JSON.parse(stdout)]).toEqual([0, { key: 'stuck', released: true }]);
    await expect.poll(() => lock.signal.reason).toMatchObject({ reason: 'revoked' });
    await expect(next.acquire('stuck', next.settings({ wait: 0 }))).rejects.toThrow('is busy');
    await lock.release();
    expect((await next.acquire('stuck')).held).toBe(true);
  });
});

describe('the command line', () => {
  it.each([
    [[], 'Usage:'],
    [['run', 'key', 'migrate', '--namespace', 'x'], 'put "--" between'],
    [['run', 'key', '--wait', 'soon', '--', 'true'], 'such as 30s'],
    [['run', 'key', '--ttl', '5', '--', 'true'], '"ttl" must be'],
    [['run', 'key', '--store', 'memory://', '--', 'true'], 'only inside one process'],
    [['list', '--store', ''], 'in --store or in the variable'],
    [['list', '--stor=redis://:hunter2@127.0.0.1'], '--store <url>'],
    [['list', '--stor=postgres://127.0.0.1/shop?password=hunter2'], 'unknown option'],
  ])('refuses %j and says what to change', async (args, advice) => {
    const { status, stdout, stderr } = await cli(args).ended;

    expect([status, stdout]).toEqual([64, '']);
    expect(stderr).toContain(advice);
    expect(stderr).not.toContain('hunter2');
  });

  it('fails, and runs nothing, when the store hangs up or is silent', async () => {
    const [rude, silent] = [await FaultyProxy.to(port()), await FaultyProxy.to(port())];
    onTestFinished(async () => {
      await Promise.all([rude.stop(), silent.stop()]);
    });
    rude.filter = () => false;
    silent.silence();

    const outcomes = await Promise.all(
      [rude, silent].map((proxy) => {
        const url = `redis://:hunter2@127.0.0.1:${proxy.port}`;
        return cli(['run', 'key', '--ttl', '1000', '--', 'echo', 'ran'], { url }).ended;
      }),
    );

    for (const { status, stdout, stderr } of outcomes) {
      expect([status, stdout]).toEqual([69, '']);
      expect(stderr).toContain('The lock store is unavailable');
      expect(stderr).not.toContain('hunter2');
    }
  });

  it('works as CommonJS, through a link such as npm makes', async () => {
    const directory = mkdtempSync(join(tmpdir(), 'lock-bin-'));
    onTestFinished(() => rmSync(directory, { recursive: true }));
    const bin = join(directory, 'lock');
    symlinkSync(binOf('cjs'), bin);
    const run = cli(['run', 'cjs', '--', 'sh', '-c', 'echo up; sleep 600'], { bin });
    await run.prints('up');

    run.child.kill('SIGKILL');

    // Only a watchdog that was found and started ends the command now.
    expect((await run.ended).stderr).toBe('');
  });
});
