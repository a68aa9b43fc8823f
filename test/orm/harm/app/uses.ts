import { AsyncLocalStorage } from 'node:async_hooks';
import { insert, outcomeOf, type Subject } from './subject.js';

const requests = new AsyncLocalStorage<string>();

export function refuse(): never {
  throw new RangeError('refused');
}

/** What applications do with any library. */
export function commonUses(subject: Subject): Record<string, () => unknown> {
  const { transaction, nested, query } = subject;
  const add = async (tx: unknown, id: number) => query(tx, insert(id));
  return {
    commit: () => transaction((tx) => add(tx, 1).then(() => 'done')),
    rollback: () => transaction((tx) => add(tx, 1).then(refuse)),
    'a callback that throws at once': () => transaction(refuse),
    'a statement that fails': () => transaction((tx) => add(tx, 1).then(() => add(tx, 1))),
    'an error that is swallowed': () =>
      transaction((tx) => add(tx, 1).then(() => outcomeOf(() => add(tx, 1)))),
    'statements that are sent together': () =>
      transaction((tx) => Promise.all([add(tx, 1), add(tx, 2)]).then(() => {})),
    "the application's own async context": () =>
      requests.run('mine', () => transaction((tx) => add(tx, 1).then(() => requests.getStore()))),
    ...(nested && {
      savepoints: () =>
        transaction(async (tx) => {
          await nested(tx, (inner) => add(inner, 1));
          const undone = await outcomeOf(() => nested(tx, (inner) => add(inner, 2).then(refuse)));
          await add(tx, 3);
          return undone;
        }),
    }),
  };
}
