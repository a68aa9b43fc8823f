import fc from 'fast-check';
import { expect, it } from 'vitest';
import type { TicketRequest } from '../../../lib/index.js';
import { parseQueue } from '../../../lib/stores/sql/session/queue-format.js';
import { absentRow, type Row } from '../../../lib/stores/sql/session/rows.js';
import { Draft } from '../../../lib/stores/sql/queue/draft.js';

const TTL = 1000;
const START = 1.8e15;

function save(draft: Draft, stamp: number): Row {
  const { name, version, queue } = draft.toChange('owner');
  return { name, version, queue, stamp, now: stamp, origin: '' };
}

const draftOf = (row: Row) => new Draft(row, parseQueue(row.queue)!);

function queue(serial: number): TicketRequest {
  return { action: 'queue', ticket: { id: `owner_${serial}`, key: 'k', limit: Infinity } };
}

it("keeps a row's tokens fixed and growing, and its leases whole, however the clock steps", () => {
  const writes = fc.array(
    fc.record({
      step: fc.integer({ min: -5000, max: 5000 }),
      count: fc.nat(3),
      drop: fc.boolean(),
    }),
  );
  const property = fc.property(writes, (script) => {
    let [row, clock, serial] = [absentRow('k'), START, 0];
    const tokens = new Map<string, number>();
    for (const [batch, { step, count, drop }] of script.entries()) {
      const draft = draftOf(row);
      if (drop && serial > 1) draft.apply({ ...queue(serial), action: 'remove' }, TTL, batch);
      for (let added = 0; added < count; added++) draft.apply(queue(++serial), TTL, batch);
      row = save(draft, (clock += step));

      for (const { id, token, expires } of draftOf(row).tickets) {
        if (!tokens.has(id)) {
          expect(token).toBeGreaterThan(Math.max(clock, ...tokens.values()));
          expect(expires * 1000).toBeGreaterThanOrEqual(clock + TTL * 1000);
          tokens.set(id, token);
        }
        expect(token).toBe(tokens.get(id));
      }
    }
  });
  fc.assert(property, { seed: 4 });
});

it('does not write again for a batch that the row shows was saved', () => {
  const first = draftOf(absentRow('k'));
  first.apply(queue(1), TTL, 7);
  const row = save(first, START);
  const editedBy = (batch: number) => {
    const draft = draftOf(row);
    draft.apply(queue(1), TTL, batch);
    return draft.edited;
  };
  expect([editedBy(7), editedBy(8)]).toEqual([false, true]);
});

// Instances of different releases share a table, so this row has to stay readable.
it('reads a row as it is stored', () => {
  const stamp = 1_800_000_000_000_000;
  const queue =
    '{"floor":0,"issued":2,"tickets":[["o_1",1,"granted",1,0,10000,1],["o_2",null,"waiting",2,0,10000,1]]}';
  const since = stamp / 1000;
  expect(
    draftOf({ name: 'lock/k', version: 1, stamp, now: stamp + 1000, queue, origin: '' }).records(),
  ).toEqual([
    { id: 'o_1', limit: 1, state: 'granted', token: stamp + 1, since },
    { id: 'o_2', limit: Infinity, state: 'waiting', token: stamp + 2, since },
  ]);
});

it.each([
  ['a ticket', 1, true],
  ['a reservation', -1, false],
])('lets a crash undo the delete of %s only if that would soon expire', (_, batch, mayBeLost) => {
  const row = { ...absentRow('lock/k'), version: 1, stamp: 2e15, now: 2e15 };
  const draft = new Draft(row, {
    floor: 0,
    issued: 1,
    tickets: [['o_1', 1, 'granted', 1, 0, 1000, batch]],
  });
  draft.apply({ action: 'remove', ticket: { id: 'o_1', key: 'k', limit: 1 } }, 1000, 2);
  expect(draft.toChange('o')).toMatchObject({ queue: '', mayBeLost });
});
