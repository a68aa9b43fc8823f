// What only resembles a database client goes on as it would without the module.
import { rm, writeFile } from 'node:fs/promises';
import { createRequire } from 'node:module';
import { dirname, join } from 'node:path';
import { Body, Controller, Post } from '@nestjs/common';
import { DataSource, EntityManager } from 'typeorm';
import { describe, expect, it, onTestFinished, vi } from 'vitest';
import { LIBRARIES } from '../../../lib/core/transactions/libraries.js';
import { Locked } from '../../../lib/index.js';
import { scratchDirectory } from '../../servers/server-process.js';
import { startApp } from '../../nest/app.js';

describe.each(LIBRARIES)("an application's own class with the members of $name", (library) => {
  class Own {}
  const members = [library.members, ...(library.passed ?? [])].flat();
  for (const name of members) Reflect.set(Own.prototype, name, () => name);
  Reflect.set(Own.prototype, library.method, (work: any, given: unknown) => work(given));

  it.each([
    ['nothing', undefined],
    ['a plain object', {}],
    ['another of its kind', new Own()],
  ])('works as before when its callback gets %s', async (_, given) => {
    const { app } = await startApp({ providers: [Own] });
    const call = (work: unknown) => app.get<any>(Own)[library.method](work, given);
    const error = new Error('mine');
    expect(call((received: unknown) => received === given)).toBe(true);
    expect(await call(async () => 7)).toBe(7);
    await expect(call(() => Promise.reject(error))).rejects.toBe(error);
  });
});

describe('a stubbed query runner', () => {
  const stub = () => {
    const names = ['connect', 'startTransaction', 'commitTransaction', 'release'];
    return { ...Object.fromEntries(names.map((name) => [name, vi.fn()])), manager: {} } as any;
  };

  it.each([
    ['a plain manager', (runner: any) => runner.manager],
    ['a real manager', (runner: any, db: DataSource) => new EntityManager(db, runner)],
  ])('with %s gets the calls that it always got', async (_, managerOf) => {
    const db = new DataSource({ type: 'postgres' });
    const runner = stub();
    runner.manager = managerOf(runner, db);
    const { commitTransaction } = runner;
    db.createQueryRunner = () => runner;
    await startApp({ providers: [{ provide: DataSource, useValue: db }] });
    expect(await db.transaction(async (manager) => manager === runner.manager)).toBe(true);
    expect(runner.commitTransaction).toBe(commitTransaction);
    expect(commitTransaction).toHaveBeenCalledOnce();
  });
});

describe('a proxy', () => {
  /** Records each of its traps, and throws as one does outside a request. */
  function tripwire(target: object) {
    const sprung: string[] = [];
    const trap = (name: string) => () => {
      sprung.push(name);
      throw new Error('There is no request.');
    };
    const traps = Object.getOwnPropertyNames(Reflect).map((name) => [name, trap(name)]);
    return { sprung, proxy: new Proxy(target, Object.fromEntries(traps)) };
  }

  it.each([
    ['an object', {}],
    ['a function', function lazy() {}],
  ])('of %s that a file exports is not woken', async (_, target) => {
    const { proxy, sprung } = tripwire(target);
    const file = join(scratchDirectory('proxy'), 'db.cjs');
    await writeFile(file, '');
    const require = createRequire(import.meta.url);
    require(file);
    onTestFinished(() => (delete require.cache[file], rm(dirname(file), { recursive: true })));
    for (const exports of [proxy, { db: proxy }, { db: Object.create(proxy) }]) {
      require.cache[file]!.exports = exports;
      const { log } = await startApp();
      expect([sprung, log.join().includes('before the commit')]).toEqual([[], false]);
    }
  });

  it("that throws is no trouble as a provider's property or as an argument", async () => {
    const { proxy } = tripwire({});
    class Service {
      readonly db = proxy;
      @Locked('a')
      async work(_db: unknown, _options: unknown) {
        return 7;
      }
    }
    const { app, log } = await startApp({ providers: [Service] });
    expect(await app.get(Service).work(proxy, { proxy })).toBe(7);
    expect(log.join()).not.toContain('before the commit');
  });
});

it('a JSON body with the names of any client is only data', async () => {
  @Controller()
  class Orders {
    @Post()
    @Locked('orders')
    async place(@Body() body: object) {
      return body;
    }
  }
  const { url } = await startApp({ controllers: [Orders] });
  const names = LIBRARIES.flatMap(({ members, passed = [] }) => [members, ...passed].flat());
  for (const value of [1, null]) {
    const prototype = Object.fromEntries(names.map((name) => [name, value]));
    for (const data of [
      { constructor: { prototype } },
      { inner: { constructor: { prototype } } },
      prototype,
    ]) {
      const headers = { 'content-type': 'application/json', connection: 'close' };
      const answer = await fetch(url!, { method: 'POST', headers, body: JSON.stringify(data) });
      expect([answer.status, await answer.text()]).toEqual([201, JSON.stringify(data)]);
    }
  }
});
