import { spawn, spawnSync } from 'node:child_process';
import { once } from 'node:events';
import { describe, expect, it, onTestFinished } from 'vitest';
import { redisCommand, startRedis } from '../servers/redis.js';
import { runDemo } from './demo-command.js';
import { call } from './http.js';

async function useRedis() {
  const redis = await startRedis();
  onTestFinished(() => redis.stop());
  return { ...redis, server: redis.nodes[0] };
}

describe('npm start', () => {
  async function start(settings: Record<string, string> = {}) {
    const env = { PORT: '0', NO_COLOR: '1', ...settings };
    const child = spawn(process.execPath, ['build/sample-app/main.js'], { env });
    onTestFinished(() => void child.kill('SIGKILL'));
    let output = '';
    child.stdout.on('data', (chunk: Buffer) => (output += chunk.toString()));
    await expect.poll(() => output).toContain('Serving on');
    return { child, url: /Serving on (\S+)/.exec(output)![1] };
  }

  it('serves on loopback with no settings, and stops on SIGTERM', async () => {
    const { child, url } = await start();

    expect(url).toMatch(/^http:\/\/127\.0\.0\.1:/);
    expect(await call(`${url}/health`)).toEqual({ status: 200, body: { status: 'ok' } });
    child.kill();
    expect(await once(child, 'exit')).toEqual([null, 'SIGTERM']);
  });

  it('refuses a malformed STOCK_URL without showing its password', () => {
    const options = { env: { STOCK_URL: 'redis://:top/secret@' }, encoding: 'utf8' } as const;
    const { status, stderr } = spawnSync(process.execPath, ['build/sample-app/main.js'], options);

    expect([status, stderr]).toEqual([1, expect.stringContaining('STOCK_URL is not a valid URL')]);
    expect(stderr).not.toContain('secret');
  });

  it('keeps both stock and locks at STOCK_URL, and is unhealthy without that Redis', async () => {
    const redis = await useRedis();
    const { url } = await start({ STOCK_URL: redis.url });
    await call(`${url}/products`, { id: 'pen', stock: 2 });
    await call(`${url}/products/pen/decrement`, { quantity: 1 });

    expect(await redisCommand(redis.server, 'HGET', 'inventory:stock', 'pen')).toBe('1');
    expect((await call(`${url}/health`)).status).toBe(200);
    await redis.server.kill();
    expect((await call(`${url}/health`)).status).toBe(503);
  });
});

describe('npm run demo', () => {
  it('needs no server, and oversells only without the lock', async () => {
    const { status, stderr, locked, batched, carts, unlocked } = await runDemo();

    expect([status, stderr]).toEqual([0, '']);
    for (const row of [locked, batched, carts]) expect(row.slice(0, 3)).toEqual([100, 100, 0]);
    expect(unlocked[2]).toBeGreaterThan(0);
  });

  it("touches none of a Redis's keys, and leaves only its namespace's own state", async () => {
    const { url, server } = await useRedis();
    const mine = ['inventory:stock', 'mine', 'lock:locks', 'mine too'];
    await redisCommand(server, 'MSET', ...mine);

    expect((await runDemo('--store', url)).status).toBe(0);

    expect(await redisCommand(server, 'DBSIZE')).toBe(3);
    expect(await redisCommand(server, 'HKEYS', 'lock-demo:locks')).toEqual(['']);
    expect(await redisCommand(server, 'MGET', mine[0], mine[2])).toEqual([mine[1], mine[3]]);
  });

  it('fails with the cause when the store is down', async () => {
    const { url, server } = await useRedis();
    await server.kill();

    const { status, stderr } = await runDemo('--store', url);

    expect(status).toBe(1);
    expect(stderr).toMatch(/^The lock store is unavailable: .*\n$/);
  });
});
