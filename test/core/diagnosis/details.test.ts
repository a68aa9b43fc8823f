import { AsyncLocalStorage } from 'node:async_hooks';
import { inspect } from 'node:util';
import { describe, expect, it } from 'vitest';
import { LockBusyError, MemoryStore } from '../../../lib/index.js';
import { openInstance } from '../../support/instance.js';
import { twoInstances } from '../fixture.js';

const sale = { label: 'sale', note: { request: 'r1' } };

describe('who holds a key', () => {
  it('shows, with the callers behind it, to inspect, list, an error and an event', async () => {
    const { a, b } = await twoInstances();
    await a.acquire('k', a.settings(sale));
    for (let n = 0; n < 40; n++) a.acquire('k').catch(() => {});
    const holder = { ...sale, pid: process.pid, heldFor: expect.any(Number) };
    const use = { holders: [holder], waiting: 40 };

    expect(await a.inspect('k')).toMatchObject({ ...use, holders: [{ ...holder, local: true }] });
    await expect.poll(() => b.inspect('k')).toMatchObject(use);
    expect(await b.list()).toMatchObject([use]);
    const error = await b.acquire('k', b.settings({ wait: 0 })).catch((error) => error);
    expect(error).toMatchObject(use);
    expect(error.holders[0].heldFor).toBeGreaterThan(400);
    expect(error.message).toMatch(
      /as "sale" with the note {"request":"r1"} has held it for \d+\.\d s, and 40 callers wait/,
    );
    expect(b.seen).toMatchObject([{ type: 'busy', ...use }]);
    expect(JSON.stringify(error.getResponse())).not.toMatch(/sale|r1|40 /);
  });

  it('is this process, when a handle is in the way of a later call', async () => {
    const { a } = await twoInstances({ wait: 0 });
    await a.acquire('k', a.settings({ label: 'import' }));
    await expect(a.withLock('k', () => {})).rejects.toThrow('this process as "import" has held it');
  });

  it("comes from the module's note, read in the caller's context", async () => {
    const request = new AsyncLocalStorage<string>();
    const { a } = await twoInstances({ note: () => request.getStore()!.toUpperCase() });
    await request.run('r7', () => a.acquire('k'));
    await a.acquire('no request');
    expect((await a.list()).map(({ holders }) => holders[0].note)).toEqual(['R7', undefined]);
    expect(a.warnings).toEqual([expect.stringContaining('"note" failed')]);
  });

  it('is logged when a wait runs out inside another lock', async () => {
    const { a, b } = await twoInstances();
    await b.acquire('inner');
    const nested = () => a.withLock('inner', () => {}, a.settings({ wait: 10, label: 'pay' }));
    await expect(a.withLock('outer', nested, a.settings(sale))).rejects.toThrow(LockBusyError);
    expect(a.warnings).toEqual([
      expect.stringMatching(/"inner" \("pay"\).*inside.*"outer" \("sale"\)/),
    ]);
  });
});

it('a lock and the result of inspect can be logged, and show nothing of the store', async () => {
  const store = Object.assign(new MemoryStore(), { password: 'hunter2' });
  const a = await openInstance(store);
  const lock = await a.acquire('k');
  const fields = {
    keys: ['k'],
    mode: 'exclusive',
    held: true,
    fencingToken: String(lock.fencingToken),
  };
  expect(JSON.parse(JSON.stringify(lock))).toEqual(fields);
  expect(inspect(lock)).toContain('held: true');
  expect(Reflect.ownKeys(lock)).toEqual(['keys']);
  expect(inspect(lock, { depth: null, customInspect: false, showHidden: true })).not.toContain(
    'hunter2',
  );
  expect(JSON.parse(JSON.stringify(await a.inspect('k')))).toMatchObject({
    holders: [{ fencingToken: fields.fencingToken }],
  });
});

it.each([
  ['too few statuses', []],
  ['nothing', undefined],
  ['a token that is not a number', [{ state: 'granted', token: '17' }]],
])('a store that answers with %s fails the call, and is named', async (_name, answer) => {
  const { a, link } = await twoInstances();
  link.intercept = async () => (link.heal(), answer as any);
  await expect(a.acquire('k')).rejects.toThrow('The lock store UnreliableStore did not answer');
});
