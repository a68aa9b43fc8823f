// An application that is built in several ways, and run with and without the module.
import 'reflect-metadata';
import { Module } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import type { LockService } from '../../../../lib/index.js';
import { insert, outcomeOf, type Settings, type Subject } from './subject.js';
import { commonUses, refuse } from './uses.js';

export interface Start extends Settings {
  /** Each is a file in `libraries`, and after a space the name of one of its exports. */
  subjects: string[];
  /** The package's main file. Without it, none of the package is loaded. */
  entry?: string;
  /** Whether the clients are providers. */
  provided: boolean;
}

const subjects = new Map<string, Subject>();
let locks: LockService;

async function inSubject(name: string, text: string) {
  const { transaction, query } = subjects.get(name)!;
  return transaction(async (tx) => query(tx, text));
}

const methods = {
  async start(start: Start) {
    for (const name of start.subjects) {
      const [file, member = 'open'] = name.split(' ');
      subjects.set(name, await (await import(`./libraries/${file}.js`))[member](start));
    }
    const lib = start.entry && (await import(start.entry));
    const providers = [...subjects].map(([provide, { client }]) => ({ provide, useValue: client }));
    @Module({
      imports: lib ? [lib.DistributedLockModule.forRoot({ store: 'memory://', wait: '10s' })] : [],
      providers: start.provided ? providers : [],
    })
    class AppModule {}
    const app = await NestFactory.createApplicationContext(AppModule, { logger: ['error'] });
    locks = lib && app.get(lib.LockService);
  },

  /** Takes no lock. Tells how each use ended, and which rows it left. */
  async use(name: string) {
    const subject = subjects.get(name)!;
    const outcomes: Record<string, unknown> = {};
    for (const [title, use] of Object.entries({ ...commonUses(subject), ...subject.uses })) {
      await inSubject(name, 'DELETE FROM items');
      const outcome = await outcomeOf(use);
      outcomes[title] = {
        ...outcome,
        rows: await inSubject(name, 'SELECT * FROM items ORDER BY id'),
      };
    }
    return outcomes;
  },

  /** Five callers add 20 to a number, each in a lock that its transaction takes twice. */
  async crowd(name: string) {
    const { transaction, query } = subjects.get(name)!;
    const read = async (tx: unknown) => (await query(tx, 'SELECT * FROM items'))[0].n;
    const raise = async (tx: unknown) => query(tx, `UPDATE items SET n = ${(await read(tx)) + 1}`);
    const call = async () => {
      for (let round = 0; round < 4; round++) {
        await transaction(async (tx) => {
          await locks.withLock(name, () => raise(tx));
          await locks.withLock(name, () => read(tx));
          await read(tx);
        });
      }
    };
    await inSubject(name, 'DELETE FROM items');
    await inSubject(name, insert(1));
    await Promise.all(Array.from({ length: 5 }, call));
    return transaction(read);
  },

  /** Counts the rows after a `once` that adds one is called again, in a nested transaction that fails and then outside it. */
  async once(name: string) {
    const { transaction, nested, query } = subjects.get(name)!;
    let id = 0;
    const add = (tx: unknown) =>
      locks.once(`once:${name}`, () => query(tx, insert(++id)).then(() => {}), { keep: '1m' });
    await inSubject(name, 'DELETE FROM items');
    await outcomeOf(() => transaction((tx) => add(tx).then(refuse)));
    await transaction(async (tx) => {
      if (nested) await outcomeOf(() => nested(tx, (inner) => add(inner).then(refuse)));
      await add(tx);
    });
    await transaction(add);
    return (await inSubject(name, 'SELECT * FROM items')).length;
  },
};

export type Methods = typeof methods;

process.on('message', ([method, argument]: [keyof Methods, never]) => {
  void outcomeOf(() => methods[method](argument)).then((outcome) => process.send!(outcome));
});
process.on('disconnect', () => process.exit());
