import fc from 'fast-check';
import { expect, it } from 'vitest';
import { HeldTickets } from '../../../lib/core/stall/held-tickets.js';

const ticket = fc.record({
  key: fc.oneof(fc.string({ unit: 'grapheme', minLength: 1 }), fc.constant('k'.repeat(1024))),
  limit: fc.constantFrom(1, 7, Infinity),
  token: fc.maxSafeNat(),
  storedAs: fc.constantFrom('', 'i'.repeat(110)),
  reserved: fc.boolean(),
  renewedAt: fc.nat(9),
});

it('shows a reader of the memory exactly the tickets that are held, however they came and went', () => {
  const steps = fc.array(fc.oneof(ticket, ticket, fc.nat()), { maxLength: 300, size: 'max' });
  const property = fc.property(steps, (steps) => {
    const tickets = new HeldTickets();
    const held: { place: number; entry: { serial: number; renewedAt: number } }[] = [];
    for (const [serial, step] of steps.entries()) {
      if (typeof step !== 'number') {
        const entry = { ...step, serial, until: Infinity };
        held.push({ place: tickets.add(entry), entry });
      } else if (held.length > 0) {
        tickets.remove(held.splice(step % held.length, 1)[0].place);
      }
    }
    const read = new HeldTickets(tickets.memory).read().sort((a, b) => a.serial - b.serial);
    expect(read).toEqual(held.map(({ entry }) => entry));
    expect(tickets.read(4)).toHaveLength(read.filter(({ renewedAt }) => renewedAt <= 4).length);
    expect(tickets.count).toBe(held.length);
  });
  fc.assert(property, { seed: 1, numRuns: 40 });
});

it('needs no more memory for tickets that follow one another', () => {
  const tickets = new HeldTickets();
  const { memory } = tickets;
  for (let serial = 0; serial < 10_000; serial++) {
    const key = 'k'.repeat(serial % 1024);
    tickets.remove(
      tickets.add({ serial, key, limit: 1, token: 1, storedAs: '', reserved: false, renewedAt: 0 }),
    );
  }
  expect(tickets.memory).toBe(memory);
});
