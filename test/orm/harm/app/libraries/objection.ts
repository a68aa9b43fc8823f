import * as objection from 'objection';
import type { Settings, Subject } from '../subject.js';
import { open as openKnex } from './knex.js';

export function open(settings: Settings): Subject {
  const subject = openKnex(settings);
  class Item extends objection.Model {
    static override tableName = 'items';
  }
  Item.knex(subject.client);
  return {
    ...subject,
    client: Item,
    transaction: (work) => Item.transaction(work),
    nested: (trx, work) => Item.transaction(trx, work),
    uses: {
      'models that are bound to a transaction': () =>
        objection.transaction(Item, (Bound) => Bound.query().insert({ id: 1, n: 1 } as object)),
    },
  };
}
