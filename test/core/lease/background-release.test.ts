import { describe, expect, it } from 'vitest';
import { gate, twoInstances } from '../fixture.js';

const background = { release: 'background' } as const;

describe("release: 'background'", () => {
  it("returns before the release is sent, which then shares the next call's batch", async () => {
    const { a, link } = await twoInstances(background);
    await a.withLock('x', () => {});
    expect(link.actions).toEqual(['queue']);
    await a.withLock('y', () => {});
    expect(link.batches[1].map(({ action }) => action)).toEqual(['remove', 'queue']);
  });

  it('does not make the same instance find the key busy, however the store orders things', async () => {
    const { a, link } = await twoInstances({ ...background, wait: 0 });
    const sent = gate();
    link.intercept = async (send, [{ action }]) => {
      if (action !== 'remove') return send();
      sent.open();
      await new Promise((resolve) => setTimeout(resolve, 20));
      return send();
    };
    await a.withLock('k', () => {});
    await sent.opened;
    expect(await a.withLock('k', () => 'ran')).toBe('ran');
  });

  it('is not seen by inspect, list or forceRelease', async () => {
    const { a } = await twoInstances(background);
    const after = async <T>(look: () => Promise<T>) => (await a.withLock('k', () => {}), look());
    expect((await after(() => a.inspect('k'))).holders).toEqual([]);
    expect(await after(() => a.list())).toEqual([]);
    expect(await after(() => a.forceRelease('k'))).toBe(false);
  });

  it('is finished by shutdown', async () => {
    const { a, b } = await twoInstances({ ...background, ttl: 60_000 });
    await a.withLock(['x', 'y'], () => {});
    await a.close();
    expect(await b.list()).toEqual([]);
    expect(a.seen.map(({ type }) => type)).toEqual(['acquired', 'released']);
  });

  it('gives each call a larger token, and lets another process in while one loops', async () => {
    const { a, b } = await twoInstances(background);
    let [last, stop] = [0n, false];
    const take = ({ fencingToken }: { fencingToken: bigint }) => {
      expect(fencingToken).toBeGreaterThan(last);
      last = fencingToken;
    };
    const loop = (async () => {
      while (!stop) await a.withLock('k', take);
    })();
    for (let turn = 0; turn < 5; turn++) await b.withLock('k', take);
    stop = true;
    await loop;
  });
});
