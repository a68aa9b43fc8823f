import fc from 'fast-check';
import { expect, it } from 'vitest';
import { Chain } from '../../lib/base/chain.js';

class Item {
  previous: Item | undefined;
  next: Item | undefined;
  constructor(readonly name: number) {}
}

it('a chain keeps the order of an array, whichever items leave and however often', () => {
  const steps = fc.array(fc.tuple(fc.constantFrom('push', 'remove'), fc.nat(5)));
  const property = fc.property(steps, (script) => {
    const items = Array.from({ length: 6 }, (_, name) => new Item(name));
    const chain = new Chain<Item>();
    let model: number[] = [];
    for (const [action, name] of script) {
      if (action === 'remove') {
        chain.remove(items[name]);
        model = model.filter((other) => other !== name);
      } else if (!model.includes(name)) {
        chain.push(items[name]);
        model.push(name);
      }
      expect(chain.toArray().map((item) => item.name)).toEqual(model);
      expect([chain.size, chain.last?.name]).toEqual([model.length, model.at(-1)]);
    }
  });
  fc.assert(property, { seed: 20_270_103 });
});
