import { type ChildProcess, fork } from 'node:child_process';
import { afterAll, beforeAll, beforeEach, describe, expect, it } from 'vitest';
import { LockLostError } from '../../../lib/index.js';
import { channel } from '../../chaos/channel.js';
import { postgresQuery, startPostgres } from '../../servers/postgres.js';
import type { Deployment } from '../../servers/server-process.js';
import { gate } from '../../nest/app.js';
import { LIBRARIES, openBank } from './bank.js';
import type { OtherProcess } from './other-process.js';

let postgres: Deployment | undefined;
let child: ChildProcess;
let other: ReturnType<typeof channel<OtherProcess>>;
const sql = (text: string) => postgresQuery(postgres!.url, text);
const balances = async () =>
  (await sql('SELECT balance FROM accounts ORDER BY id')).map(({ balance }) => balance);
const isFree = () => other('isFree', undefined);

beforeAll(async () => {
  // Plain `tsx` would give the CommonJS libraries a second copy of Nest.
  child = fork(new URL('other-process.ts', import.meta.url), { execArgv: ['--import', 'tsx/esm'] });
  other = channel<OtherProcess>(child, {});
  postgres = await startPostgres(['fsync=off']);
  await sql('CREATE TABLE accounts (id int PRIMARY KEY, balance int)');
});
afterAll(async () => {
  child.kill();
  await postgres?.stop();
});

describe.each(LIBRARIES)('with %s', (library) => {
  let app: Awaited<ReturnType<typeof openBank>>;
  beforeAll(async () => {
    const { url } = postgres!;
    [app] = await Promise.all([openBank(library, url), other('open', { library, url })]);
  });
  afterAll(() => Promise.all([app.close(), other('close', undefined)]));
  beforeEach(async () => {
    await expect.poll(isFree).toBe(true);
    await sql('DELETE FROM accounts; INSERT INTO accounts VALUES (1, 1000), (2, 0)');
  });

  it.each(['above', 'below', 'inside'] as const)(
    '100 transfers from two processes all count, with the lock %s the transaction',
    async (order) => {
      await Promise.all([app.transferMany(order, 50), other('transfer', { order, count: 50 })]);
      expect(await balances()).toEqual([900, 100]);
    },
  );

  it('a key is kept until the commit, and later calls in the transaction enter it in turn', async () => {
    const { bank, transfer } = app;
    await bank.transaction(async () => {
      await bank.locked(transfer);
      expect(await isFree()).toBe(false);
      await Promise.all([bank.locked(transfer), bank.locked(transfer)]);
      expect(await isFree()).toBe(false);
    });
    await expect.poll(isFree).toBe(true);
    expect(await balances()).toEqual([997, 3]);
  });

  it('a holder lends its key through its own transaction decorator, and through TypeORM', async () => {
    const { bank, transfer, dataSource } = app;
    await bank.lockedTransaction(() => bank.locked(transfer));
    await bank.lockedTransaction(() => bank.above());
    await bank.locked(() => dataSource.transaction(() => bank.locked(transfer)));
    expect(await balances()).toEqual([997, 3]);
  });

  it('a holder lends its key to a transactional method, above the transaction or when told to', async () => {
    const { bank, locks } = app;
    await bank.locked(() => bank.above());
    await locks.withLock('accounts', () => bank.below(), { reentrant: 'always' });
    expect(await balances()).toEqual([998, 2]);
  });

  it('a rollback frees the key', async () => {
    const { bank, transfer } = app;
    const failing = bank.transaction(async () => {
      await bank.locked(transfer);
      expect(await isFree()).toBe(false);
      throw new Error('declined');
    });
    await expect(failing).rejects.toThrow('declined');
    await expect.poll(isFree).toBe(true);
    expect(await balances()).toEqual([1000, 0]);
  });

  it('a broken connection, which fails even the rollback, frees the key', async () => {
    const { bank, transfer, query } = app;
    const failing = bank.transaction(async () => {
      await bank.locked(transfer);
      await query('SELECT pg_terminate_backend(pg_backend_pid())');
    });
    await expect(failing).rejects.toThrow(/terminat/);
    await expect.poll(isFree).toBe(true);
  });

  it('a key from a savepoint is kept for the outermost transaction', async () => {
    const { bank, transfer, savepoint } = app;
    await bank.transaction(async () => {
      await savepoint(() => bank.locked(transfer));
      expect(await isFree()).toBe(false);
      await bank.locked(transfer);
    });
    await expect.poll(isFree).toBe(true);
    expect(await balances()).toEqual([998, 2]);
  });

  it('a key from a new transaction, or from none, is free while the outer one is open', async () => {
    const { bank, transfer } = app;
    await bank.transaction(async () => {
      await bank.newTransaction(async () => {
        await bank.locked(transfer);
        expect(await isFree()).toBe(false);
      });
      await expect.poll(isFree).toBe(true);
      await bank.noTransaction(async () => {
        await bank.locked(transfer);
        expect(await isFree()).toBe(true);
      });
    });
    expect(await balances()).toEqual([998, 2]);
  });

  it("a new transaction does not enter the outer one's key, whose writes it cannot see", async () => {
    const { bank, locks, transfer } = app;
    await bank.transaction(async () => {
      await bank.locked(transfer);
      const inner = bank.newTransaction(() => locks.withLock('accounts', () => {}, { wait: 0 }));
      await expect(inner).rejects.toMatchObject({ key: 'accounts' });
    });
  });

  it('a key is kept until the transactions on both databases have ended', async () => {
    const { bank, transfer } = app;
    await bank.auditTransaction(async () => {
      await bank.transaction(() => bank.locked(transfer));
      expect(await isFree()).toBe(false);
    });
    await expect.poll(isFree).toBe(true);
  });

  it('a lock that is lost before the commit rolls the transaction back', async () => {
    const { bank, locks, transfer } = app;
    const losing = bank.transaction(async () => {
      await bank.locked(transfer);
      const lost = gate();
      const listener = locks.events$.subscribe(({ type }) => type === 'lost' && lost.open());
      await locks.forceRelease('accounts');
      await lost.opened;
      listener.unsubscribe();
    });
    await expect(losing).rejects.toThrow(LockLostError);
    expect(await balances()).toEqual([1000, 0]);
  });

  it('work that outlives its transaction keeps no key', async () => {
    const { bank } = app;
    const committed = gate();
    let later!: Promise<unknown>;
    await bank.transaction(() =>
      bank.transaction(async () => {
        later = committed.opened.then(() => bank.locked(async () => {}));
      }),
    );
    committed.open();
    await later;
    expect(await isFree()).toBe(true);
  });
});
