// The real driver, with no server: a transaction that sends no command commits without one.
import mongoose from 'mongoose';
import { expect, it, onTestFinished } from 'vitest';
import { Locked, LockLostError, Once } from '../../lib/index.js';
import { startApp } from '../nest/app.js';

const { MongoClient, MongoError } = mongoose.mongo;

async function open() {
  const client = new MongoClient('mongodb://127.0.0.1:1');
  const connection = mongoose.createConnection();
  Object.assign(connection, { client, _readyState: mongoose.STATES.connected });
  onTestFinished(() => client.close());
  class Payments {
    runs = 0;

    @Once('paid', { keep: '1m' })
    async paid() {
      this.runs++;
    }

    @Locked('stock')
    async take(_tx: unknown) {}
  }
  const started = await startApp({
    providers: [Payments, { provide: 'db', useValue: connection }],
  });
  return { ...started, connection, payments: started.app.get(Payments) };
}

function labelled(label: string) {
  const error = new MongoError(label);
  error.addErrorLabel(label);
  return error;
}

it('each attempt of a transaction that the driver retries runs @Once anew', async () => {
  const { connection, payments, isHeld } = await open();
  let attempts = 0;
  await connection.transaction(async () => {
    await payments.paid();
    expect(await isHeld('paid')).toBe(true);
    if (++attempts < 3) throw labelled('TransientTransactionError');
  });
  await payments.paid();
  expect(payments.runs).toBe(3);
});

it.each([
  ['UnknownTransactionCommitResult', 1],
  ['TransientTransactionError', 2],
])('after a commit that failed with %s, @Once has run %i times', async (label, runs) => {
  const { connection, payments, isHeld } = await open();
  const session = await connection.startSession();
  const commit = session.commitTransaction.bind(session);
  const heldAtCommit: boolean[] = [];
  session.commitTransaction = async () => {
    await commit();
    if (heldAtCommit.push(await isHeld('paid')) === 1) throw labelled(label);
  };
  await session.withTransaction(() => payments.paid());
  await payments.paid();
  expect([payments.runs, heldAtCommit]).toEqual([runs, [true, true]]);
});

it('a callback that aborts its transaction and returns has not run @Once', async () => {
  const { connection, payments } = await open();
  await connection.transaction((session) => payments.paid().then(() => session.abortTransaction()));
  await payments.paid();
  expect(payments.runs).toBe(2);
});

it('a lock that is lost before the commit aborts the transaction', async () => {
  const { connection, locks } = await open();
  const session = await connection.startSession();
  const losing = session.withTransaction(async () => {
    const { signal } = await locks.withLock('stock', (lock) => lock);
    await locks.forceRelease('stock');
    await expect.poll(() => signal.aborted).toBe(true);
  });
  await expect(losing).rejects.toThrow(LockLostError);
  expect(session.inTransaction()).toBe(false);
});

it('Mongoose itself can be the token of a provider', async () => {
  const providers = [{ provide: mongoose.Mongoose, useFactory: () => new mongoose.Mongoose() }];
  await expect(startApp({ providers })).resolves.toBeDefined();
});

it('a session is followed as an argument only while it is in a transaction', async () => {
  const { connection, payments, isHeld } = await open();
  const session = await connection.startSession();
  await payments.take(session);
  expect(await isHeld('stock')).toBe(false);
  session.startTransaction();
  await payments.take(session);
  expect(await isHeld('stock')).toBe(true);
  await session.commitTransaction();
  await expect.poll(() => isHeld('stock')).toBe(false);
});
