import pgPromise from 'pg-promise';
import { insert, type Settings, type Subject } from '../subject.js';

export function open({ postgres }: Settings): Subject {
  const db = pgPromise()(postgres);
  return {
    client: db,
    transaction: (work) => db.tx(work),
    nested: (tx, work) => tx.tx(work),
    query: (tx, text) => tx.any(text),
    close: () => db.$pool.end(),
    uses: { 'a task': () => db.task((task) => task.txIf((tx) => tx.none(insert(1)))) },
  };
}
