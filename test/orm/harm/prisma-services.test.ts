// The ways in which applications wrap a Prisma client.
import { AsyncLocalStorage } from 'node:async_hooks';
import { createRequire } from 'node:module';
import { ClsModule, ClsService } from 'nestjs-cls';
import { describe, expect, it, onTestFinished, vi } from 'vitest';
import type { LockService } from '../../../lib/index.js';
import { gate, startApp } from '../../nest/app.js';
import { prismaFolder, prismaOptions } from '../prisma.js';
import { useItems } from './items.js';

const { url, sql, counts } = useItems();

/** A client of a class that no earlier test has followed, and that start-up finds in no file. */
function newClient(address = url()) {
  const require = createRequire(import.meta.url);
  const { PrismaClient } = require(prismaFolder());
  delete require.cache[require.resolve(prismaFolder())];
  const client = new PrismaClient(prismaOptions(address));
  onTestFinished(() => client.$disconnect());
  return client;
}

const provide = (useValue: unknown) => ({ providers: [{ provide: 'db', useValue }] });

/** Three callers for each item raise it three times. */
async function crowd(locks: LockService, db: any) {
  async function raise(id: number) {
    for (let round = 0; round < 3; round++) {
      await db.$transaction(async (tx: any) => {
        await locks.withLock(`item:${id}`, async () => {
          const [{ n }] = await tx.$queryRaw`SELECT n FROM items WHERE id = ${id}`;
          await tx.$executeRaw`UPDATE items SET n = ${n + 1} WHERE id = ${id}`;
        });
        await tx.$queryRaw`SELECT 1`;
      });
    }
  }
  await Promise.all([1, 2, 3, 4].flatMap((id) => [raise(id), raise(id), raise(id)]));
}

class Bound {
  readonly $transaction: unknown;
  constructor(client: any) {
    this.$transaction = client.$transaction.bind(client);
  }
}

class Delegating {
  constructor(readonly client: any) {}
  get $transaction() {
    return this.client.$transaction.bind(this.client);
  }
  get $queryRaw() {
    return this.client.$queryRaw.bind(this.client);
  }
  $connect() {
    return this.client.$connect();
  }
}

/** As if it were a client. A call inside a transaction only gets that one's handle again. */
function joining(client: any) {
  const running = new AsyncLocalStorage<unknown>();
  class Joining {
    readonly client = client;
    $transaction(work: any) {
      const open = running.getStore();
      return open ? work(open) : client.$transaction((tx: any) => running.run(tx, work, tx));
    }
    $queryRaw() {}
    $connect() {}
  }
  return new Joining();
}

/** Services in which start-up can find the client. */
const IN_SIGHT: Record<string, (client: any) => any> = {
  'a bound $transaction': (client) => new Bound(client),
  'a bound $transaction beside the client': (client) =>
    Object.assign(new Bound(client), { client }),
  'getters for the methods': (client) => new Delegating(client),
  'the bound $transaction of an extended client in place of its own': (client) =>
    Object.assign(client, { $transaction: client.$transaction.bind(client.$extends({})) }),
  'a constructor that returns an extended client': (client) => client.$extends({}),
  'a proxy around the client': (client) => new Proxy(client, {}),
  'a $transaction that joins the one in its own async context': joining,
  'methods that pass each call on'(client) {
    class Forwarding {
      readonly client = client;
      $transaction(work: any) {
        return this.client.$transaction((tx: any) => work(new Proxy(tx, {})));
      }
      $queryRaw() {}
      $connect() {}
    }
    return new Forwarding();
  },
};

/** Services that only the driver's statements give away. */
const HIDDEN: typeof IN_SIGHT = {
  'a client in a closure': (client) => ({ $transaction: (work: any) => client.$transaction(work) }),
  'a proxy that falls back on the client': (client) =>
    new Proxy({}, { get: (_, name) => client[name] }),
};

describe('a service', () => {
  it.each(Object.entries({ ...IN_SIGHT, ...HIDDEN }))(
    'with %s loses no update',
    async (_, wrap) => {
      const service = wrap(newClient());
      const { locks } = await startApp(provide(service));
      await crowd(locks, service);
      expect(await counts()).toEqual([9, 9, 9, 9]);
    },
  );

  it.each(Object.entries(IN_SIGHT))(
    'with %s keeps even a lock that sends no statement',
    async (_, wrap) => {
      const service = wrap(newClient());
      const { locks, isHeld, log } = await startApp(provide(service));
      await service.$transaction(async () => {
        await locks.withLock('a', () => {});
        await locks.withLock('a', () => {}, { wait: 0 });
        expect(await isHeld('a')).toBe(true);
      });
      await expect.poll(() => isHeld('a')).toBe(false);
      expect(log.join()).not.toContain('before the commit');
    },
  );
});

it('a call that only joins the open transaction does not end its locks', async () => {
  const service = joining(newClient());
  const { locks, isHeld } = await startApp(provide(service));
  await service.$transaction(async () => {
    await service.$transaction(() => locks.withLock('a', () => {}));
    await locks.ping();
    expect(await isHeld('a')).toBe(true);
  });
});

it.each([[undefined], ['$transaction']])(
  'follow(service, %s) serves a bound $transaction that is no provider',
  async (method) => {
    const service: any = new Bound(newClient());
    const { locks, isHeld } = await startApp();
    locks.follow(service, method as any);
    const held = service.$transaction(() => locks.withLock('a', () => {}).then(() => isHeld('a')));
    expect(await held).toBe(true);
  },
);

it("a getter that picks a tenant goes on picking each caller's", async () => {
  await sql('CREATE DATABASE other');
  const clients: any = { postgres: newClient(), other: newClient(new URL('other', url()).href) };
  const tenant = new AsyncLocalStorage<string>();
  class Tenants extends Delegating {
    override get $transaction() {
      const client = clients[tenant.getStore() ?? 'postgres'];
      return client.$transaction.bind(client);
    }
  }
  const service = new Tenants(clients.postgres);
  await startApp(provide(service));
  const ask = () => service.$transaction((tx: any) => tx.$queryRaw`SELECT current_catalog::text`);
  for (const name of ['other', 'postgres']) {
    expect(await tenant.run(name, ask)).toEqual([{ current_catalog: name }]);
  }
});

it('a getter on the client itself is not replaced either', async () => {
  const client = newClient();
  const methods = [1, 2].map((tenant) => (() => tenant).bind(null));
  let current = 0;
  Object.defineProperty(client, '$transaction', {
    get: () => methods[current],
    configurable: true,
  });
  await startApp(provide(client));
  current = 1;
  expect(client.$transaction()).toBe(2);
});

it.each(['$transaction', '$connect'])("start-up runs no subclass's getter for %s", async (name) => {
  const get = vi.fn();
  class Inherited extends newClient().constructor {}
  Object.defineProperty(Inherited.prototype, name, { get });
  class Own extends newClient().constructor {}
  const [inherited, own] = [Inherited, Own].map((Class: any) => new Class(prismaOptions(url())));
  Object.defineProperty(own, name, { get, configurable: true });
  await startApp(provide({ inherited, own }));
  expect(get).not.toHaveBeenCalled();
});

describe("a tenant's client behind a proxy of nestjs-cls", () => {
  async function open() {
    const client = newClient();
    const proxy = ClsModule.forFeatureAsync({ provide: 'db', useFactory: () => client });
    const started = await startApp({ imports: [ClsModule.forRoot(), proxy] });
    const cls = started.app.get(ClsService);
    const inRequest = (work: (db: any) => Promise<void>) =>
      cls.run(() => cls.proxy.resolve().then(() => work(started.app.get('db'))));
    return { ...started, inRequest };
  }

  it('loses no update in crowds on different keys', async () => {
    const { locks, inRequest } = await open();
    await inRequest((db) => crowd(locks, db));
    expect(await counts()).toEqual([9, 9, 9, 9]);
  });

  it('keeps each key in its own transaction, when all callers wake in one tick', async () => {
    const { locks, inRequest, isHeld } = await open();
    await inRequest(async (db) => {
      const start = gate();
      const callers = [1, 2, 3].map((id) => {
        const [begun, returned, commit] = [gate(), gate(), gate()];
        const ended = db.$transaction(async (tx: any) => {
          begun.open();
          await start.opened;
          await locks.withLock(
            `item:${id}`,
            () => tx.$executeRaw`UPDATE items SET n = 1 WHERE id = ${id}`,
          );
          returned.open();
          await commit.opened;
        });
        onTestFinished(() => commit.open());
        return { key: `item:${id}`, begun, returned, commit, ended };
      });
      for (const { begun } of callers) await begun.opened;
      start.open();
      for (const { returned } of callers) await returned.opened;
      for (const { key, commit, ended } of callers) {
        expect(await isHeld(key)).toBe(true);
        commit.open();
        await ended;
        await expect.poll(() => isHeld(key)).toBe(false);
      }
    });
  });
});
