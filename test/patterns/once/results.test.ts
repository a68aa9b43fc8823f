import { hash } from 'node:crypto';
import { Logger } from '@nestjs/common';
import { Exclude, Expose, Transform } from 'class-transformer';
import fc from 'fast-check';
import { describe, expect, it, onTestFinished, vi } from 'vitest';
import { LockConfigError } from '../../../lib/index.js';
import { markTick } from '../../../lib/nest/cron/leader-tick.js';
import { errorOf, fleet, never } from '../fixture.js';

describe('a copy of a result', () => {
  it('equals it, whatever plain data it is', async () => {
    const { a, b } = await fleet();
    const leaves = [
      fc.string({ unit: 'binary' }),
      fc.constantFrom(undefined, null, true, '\0', '\ud800'),
      fc.double(),
      fc.constantFrom(NaN, Infinity, -Infinity, -0),
      fc.uint8Array().map((bytes) => Buffer.from(bytes)),
      fc.bigInt(),
      fc.date({ noInvalidDate: true }),
      fc.uint8Array(),
    ];
    const values = fc.anything({ values: leaves, withMap: true, withSet: true, maxDepth: 3 });
    let serial = 0;
    const property = fc.asyncProperty(values, async (value) => {
      expect(await a.once(`k${++serial}`, () => value)).toEqual(value);
      expect(await b.once(`k${serial}`, never)).toEqual(value);
    });
    await fc.assert(property, { seed: 20_270_104, numRuns: 200 });
  });

  it('may be a cycle, or nearly 4 MB', async () => {
    const { a, b } = await fleet();
    const value: Record<string, unknown> = { text: 'x'.repeat(4_194_000) };
    value.self = value;
    await a.once('k', () => value);
    expect(await b.once('k', () => 'again')).toEqual(value);
  });
});

/** What the caller that ran the body gets, after a check that a later caller gets the same. */
async function copyOf(value: unknown, options = {}): Promise<any> {
  const { a, b } = await fleet();
  const first = await a.once('k', () => value, options);
  expect(await b.once('k', never, options)).toStrictEqual(first);
  return first;
}

class Money {
  readonly #cents: number;
  readonly digits = [1];
  constructor(cents: number) {
    this.#cents = cents;
  }
  toJSON() {
    return (this.#cents / 100).toFixed(2);
  }
}

class User {
  name = 'ada';
  @Exclude() password: unknown = 'secret';
  @Expose({ groups: ['admin'] }) salary = 1;
  boss?: User;
}

describe('every caller', () => {
  it('gets a Buffer as a Buffer, and an array without its extra properties', async () => {
    const value = [Buffer.from([0, 255]), Uint8Array.of(1), Object.assign([1], { count: 1 })];
    expect(await copyOf(value)).toStrictEqual([Buffer.from([0, 255]), Uint8Array.of(1), [1]]);
  });

  it('gets what toJSON gives, and the shown fields of any other instance', async () => {
    const value = { total: new Money(1050), users: new Map([[1, new User()]]) };
    expect(await copyOf(value)).toEqual({ total: '10.50', users: new Map([[1, { name: 'ada' }]]) });
  });

  it('gets masked fields masked, and exposed getters, with other parts left whole', async () => {
    class Card {
      @Transform(({ value }) => `**${value.slice(-2)}`) number = '4242';
      @Transform(({ value: { name } }) => ({ name })) owner = { name: 'ada', toJSON: () => 'all' };
      limits = [new Money(100), new Set([Buffer.of(1)])];
      @Expose() get brand() {
        return 'visa';
      }
    }
    expect(await copyOf(new Card())).toEqual({
      number: '**42',
      owner: { name: 'ada' },
      limits: ['1.00', new Set([Buffer.of(1)])],
      brand: 'visa',
    });
  });

  it('gets no hidden field through toJSON, or through a cycle', async () => {
    class Team {
      @Exclude() budget = 1;
      members = new Set([new User()]);
      toJSON() {
        return { budget: 1, members: [...this.members].map((user) => Object.assign({}, user)) };
      }
    }
    expect(await copyOf(new Team())).toEqual({ members: [{ name: 'ada' }] });
    const user = new User();
    user.boss = user;
    user.password = () => {};
    const copy = await copyOf(user);
    expect([Object.keys(copy), copy.boss === copy]).toEqual([['name', 'boss'], true]);
  });

  it('gets no functions, as in JSON, and none of them is called', async () => {
    class Card {
      @Transform(({ value }) => `**${value.slice(-2)}`) number = '4242';
      charge = never;
      parts = { end: never, parsers: [never, 1], byName: new Map([['a', { end: never }]]) };
    }
    expect(await copyOf({ card: new Card(), end: never })).toStrictEqual({
      card: { number: '**42', parts: { parsers: [null, 1], byName: new Map([['a', {}]]) } },
    });
  });

  it('gets the fields of an instance that can be iterated', async () => {
    class List {
      items = [1];
      [Symbol.iterator]() {
        return this.items.values();
      }
    }
    expect(await copyOf(new List())).toEqual({ items: [1] });
  });

  it('gets what revive makes of its copy', async () => {
    const revive = (copy: unknown) => Object.assign(new User(), copy, { password: undefined });
    expect(await copyOf(new User(), { revive })).toBeInstanceOf(User);
  });
});

describe('a hidden field stays hidden when toJSON gives', () => {
  class Member {
    @Exclude() password = 'secret';
    @Exclude() keys = { since: new Date(0) };
    constructor(readonly name = 'ada') {}
  }
  class Holder {
    users = [new Member(), new Member('bob')];
    constructor(private readonly shape: string) {}
    toJSON() {
      return SHAPES[this.shape][0](this.users);
    }
  }
  class Card {}
  class Wrapper {
    constructor(readonly user: Member) {}
    toJSON() {
      return this.user;
    }
  }
  const [ada, bob] = [{ name: 'ada' }, { name: 'bob' }];
  const spread = (user: Member): object => Object.assign({}, user);
  const SHAPES: Record<string, [(users: Member[]) => unknown, unknown]> = {
    'an entity': [([user]) => user, ada],
    'entities under another name': [(data) => ({ data }), { data: [ada, bob] }],
    'another wrapper': [([user]) => new Wrapper(user), ada],
    'a copy': [([user]) => spread(user), ada],
    'a list of copies': [(users) => users.map(spread), [ada, bob]],
    'copies under another name': [(users) => ({ data: users.map(spread) }), { data: [ada, bob] }],
    'copies in a map': [([user]) => new Map([[1, spread(user)]]), new Map([[1, ada]])],
    'deep copies': [(users) => structuredClone(users), [ada, bob]],
    'copies through JSON': [(users) => JSON.parse(JSON.stringify(users)), [ada, bob]],
    'a copy in another class': [([user]) => Object.assign(new Card(), user), ada],
    'a copy with more fields': [([user]) => ({ page: 1, ...spread(user) }), { page: 1, ...ada }],
  };

  it.each(Object.keys(SHAPES))('%s', async (shape) => {
    expect(await copyOf(new Holder(shape))).toEqual(SHAPES[shape][1]);
  });

  it('an entity from a private field, itself, or a clone of itself', async () => {
    class Private {
      readonly #user = new Member();
      toJSON() {
        return this.#user;
      }
    }
    class Same extends Member {
      toJSON() {
        return this;
      }
    }
    class Cloned extends Member {
      toJSON() {
        return new Cloned('bob');
      }
    }
    expect(await copyOf([new Private(), new Same(), new Cloned()])).toEqual([ada, ada, bob]);
  });

  it('a total that happens to equal it, which is kept', async () => {
    class Line {
      @Exclude() cost = 12.5;
      price = 6.25;
      toJSON() {
        return { total: this.price * 2 };
      }
    }
    expect(await copyOf(new Line())).toEqual({ total: 12.5 });
  });

  it('copies of several classes, of which one shows the same field', async () => {
    class Seller {
      @Exclude() id = 1;
      name = 'ada';
    }
    class Item {
      id = 1;
      title = 'tea';
    }
    class Offer {
      parts = [new Seller(), new Item()];
      toJSON() {
        return { id: 'o1', list: this.parts.map((part) => Object.assign({}, part)).reverse() };
      }
    }
    expect(await copyOf(new Offer())).toEqual({ id: 'o1', list: [{ id: 1, title: 'tea' }, ada] });
  });
});

class Page {
  constructor(readonly rows: unknown[]) {}
}

const TOO_LARGE = 'it takes more than the limit of 4194304 bytes';

it.each([
  ['result["rows"][1] is an instance of Error', new Page([1, new Error()])],
  ['result is an instance of Float32Array', new Float32Array(1)],
  ['result is an instance of URLSearchParams', new URLSearchParams('a=1')],
  ['result[0][1] is a function', new Map([[1, () => {}]])],
  ['result is a function', never],
  ['result["file"] is an instance of Blob', { file: new Blob(['a']) }],
  ['result is an instance of Response', new Response('a')],
  ['result is an instance of Headers', { toJSON: () => new Headers({ a: 'b' }) }],
  [TOO_LARGE, '€'.repeat(1_400_000)],
  [TOO_LARGE, new Page(Array(3_000_000).fill({ toJSON: never }))],
])('says that %s, but only to those who did not run the body', async (cause, value) => {
  const { a, b } = await fleet();
  const logged = vi.spyOn(Logger.prototype, 'error').mockImplementation(() => {});
  onTestFinished(() => logged.mockRestore());
  expect(await a.once('k', () => value, { revive: never })).toBe(value);
  const error = await errorOf(b.once('k', never));
  expect(error).toBeInstanceOf(LockConfigError);
  expect(String(error)).toContain(`cannot be stored: ${cause}.`);
  expect(String(error)).toContain('locks.forget("k")');
  await expect.poll(() => logged.mock.calls[0]?.[0]).toContain(cause);
});

describe('the stored format', () => {
  const change = (name: string, value: string, keep: number) => [
    expect.objectContaining({ name: hash('sha256', name, 'base64url'), value, keep }),
  ];

  it('of a run is as other versions read it', async () => {
    const { a } = await fleet();
    await a.once('k', () => ({ at: new Date(0), sum: 1n, map: new Map([['a', undefined]]) }));
    await a.once('j', () => 1, { keep: 0 });
    vi.spyOn(Logger.prototype, 'error').mockImplementationOnce(() => {});
    await a.once('i', () => Symbol());
    await a.once('h', () => [NaN, Buffer.of(255)], { fingerprint: 1 });
    const fingerprint = `"fingerprint":"${hash('sha256', '1', 'base64url')}","hashing":2`;
    const result =
      '[[2,[[1,2],[3,4],[5,6]]],[0,"at"],[3,"1970-01-01T00:00:00.000Z"],[0,"sum"],[8,"1"],[0,"map"],[5,[[7,8]]],[0,"a"],[-1]]';
    expect(a.link.argsOf('write')).toEqual([
      change('once:k', '{"running":true}', 604_800_000),
      change('once:k', `{"result":${result}}`, 60_000),
      change('once:j', '{"running":true}', 604_800_000),
      change('once:j', '{"result":[[0,1]],"overlapOnly":true}', 10_000),
      change('once:i', '{"running":true}', 604_800_000),
      change('once:i', '{"refused":"result is a symbol"}', 60_000),
      change('once:h', `{"running":true,${fingerprint}}`, 604_800_000),
      change(
        'once:h',
        `{"extendedResult":[[1,[1,2]],["Number","NaN"],["Buffer","/w=="]],"refused":"only version 0.3 or later can read it",${fingerprint}}`,
        60_000,
      ),
    ]);
  });

  it("of a leader's scheduled run is too", async () => {
    const { a } = await fleet();
    const leader = Object.assign(await a.locker.acquire('leader:x'), { since: 0 });
    const time = Date.now();
    await markTick(a.locker, leader, { job: 'x:Jobs.run', time, next: time + 60_000 });
    const value = `{"result":[[-1]],"term":"${leader.fencingToken}"}`;
    expect(a.link.argsOf('write')).toEqual([
      change(`once:cron:x:Jobs.run:${new Date(time).toISOString()}`, value, 360_000),
    ]);
  });
});
