import {
  Collection,
  EntitySchema as MikroSchema,
  MikroORM,
  type Ref,
  ref,
} from '@mikro-orm/postgresql';
import { ClassSerializerInterceptor, Controller, Post, UseInterceptors } from '@nestjs/common';
import { Exclude, Expose, Transform } from 'class-transformer';
import { drizzle } from 'drizzle-orm/node-postgres';
import { integer, pgTable } from 'drizzle-orm/pg-core';
import { DataTypes, Model, Sequelize } from 'sequelize';
import { Column, DataSource, Entity, ManyToOne, PrimaryGeneratedColumn } from 'typeorm';
import { afterAll, beforeAll, describe, expect, it, onTestFinished, vi } from 'vitest';
import { MemoryStore, Once } from '../../../lib/index.js';
import { startApp } from '../../nest/app.js';
import { generatedPrisma, PRISMA_TABLES, prismaOptions } from '../../orm/prisma.js';
import { startPostgres } from '../../servers/postgres.js';
import type { Deployment } from '../../servers/server-process.js';

let server: Deployment;
let url: string;
beforeAll(async () => void (url = (server = await startPostgres()).url.split('?')[0]));
afterAll(() => server.stop());

const placed = new Date(0);

async function withPrisma() {
  const prisma = new (generatedPrisma().PrismaClient)(prismaOptions(url));
  onTestFinished(() => prisma.$disconnect());
  await prisma.$executeRawUnsafe(PRISMA_TABLES);
  const data = { total: '10.5', receipt: Buffer.of(7), placed };
  return () => prisma.order.create({ data, omit: { id: true } });
}

@Entity()
class Buyer {
  @PrimaryGeneratedColumn() @Exclude() id!: number;
  @Column('text') name: string = 'ada';
  @Column('text') @Exclude() password: string = 'secret';
  @Column('text') @Transform(({ value }) => value.slice(-2)) card: string = '4242';
}

@Entity()
class Purchase {
  @PrimaryGeneratedColumn() @Exclude() id!: number;
  @Column('timestamptz') placed: Date = placed;
  @ManyToOne(() => Buyer, { cascade: true }) buyer: Buyer = new Buyer();
  @Expose() get title() {
    return `For ${this.buyer.name}`;
  }
}

async function withTypeOrm() {
  const source = new DataSource({ type: 'postgres', url, entities: [Buyer, Purchase] });
  await (await source.initialize()).synchronize();
  onTestFinished(() => source.destroy());
  return () => source.manager.save(new Purchase());
}

class Basket {
  @Exclude() id!: number;
  total = 10;
  password = 'secret';
  lines = new Collection<Line>(this);
  owner!: Ref<Owner>;
}

class Owner {
  @Exclude() id!: number;
  name = 'ada';
  @Exclude() password = 'secret';
}

class Line {
  @Exclude() id!: number;
  item = 'tea';
  @Exclude() cost = 'secret';
  basket!: Basket;
}

async function withMikroOrm() {
  const id = { type: 'integer', primary: true } as const;
  const entities = [
    new MikroSchema<Basket>({
      class: Basket,
      properties: {
        id,
        total: { type: 'integer' },
        password: { type: 'text', hidden: true },
        lines: { kind: '1:m', entity: () => Line, mappedBy: 'basket' },
        owner: { kind: 'm:1', entity: () => Owner, ref: true },
      },
    }),
    new MikroSchema<Owner>({
      class: Owner,
      properties: { id, name: { type: 'text' }, password: { type: 'text' } },
    }),
    new MikroSchema<Line>({
      class: Line,
      properties: {
        id,
        item: { type: 'text' },
        cost: { type: 'text' },
        basket: { kind: 'm:1', entity: () => Basket, hidden: true },
      },
    }),
  ];
  const orm = await MikroORM.init({ clientUrl: url, entities });
  onTestFinished(() => orm.close());
  await orm.schema.createSchema();
  return async () => {
    const basket = new Basket();
    basket.lines.add(new Line());
    basket.owner = ref(new Owner());
    await orm.em.fork().persist(basket).flush();
    return orm.em.fork().findOneOrFail(Basket, basket.id, { populate: ['lines', 'owner'] });
  };
}

async function withSequelize() {
  class Invoice extends Model {
    override toJSON() {
      const { id: _id, password: _password, ...shown } = this.get();
      return shown;
    }
  }
  class Page {
    constructor(readonly rows: Invoice[]) {}
  }
  const sequelize = new Sequelize(url, { logging: false });
  onTestFinished(() => sequelize.close());
  const columns = { total: DataTypes.DECIMAL, password: DataTypes.TEXT };
  await Invoice.init(columns, { sequelize, timestamps: false }).sync();
  return async () => new Page([await Invoice.create({ total: 10.5, password: 'secret' })]);
}

async function withRenamedRows() {
  class Account extends Model {
    @Exclude() declare password: string;
  }
  class Page {
    constructor(readonly rows: Account[]) {}
    toJSON() {
      return { data: this.rows.map((row) => row.toJSON()) };
    }
  }
  const sequelize = new Sequelize(url, { logging: false });
  onTestFinished(() => sequelize.close());
  const columns = { name: { type: DataTypes.TEXT, primaryKey: true }, password: DataTypes.TEXT };
  await Account.init(columns, { sequelize, timestamps: false }).sync();
  await Account.create({ name: 'ada', password: 'secret' });
  return () =>
    sequelize.transaction(async (transaction) => new Page(await Account.findAll({ transaction })));
}

async function withDrizzle() {
  const db = drizzle(url);
  onTestFinished(() => db.$client.end());
  await db.execute('CREATE TABLE visits (id integer)');
  return async () => await db.insert(pgTable('visits', { id: integer() })).values({ id: 1 });
}

const when = placed.toISOString();

describe('a route that returns an entity answers a retry as it did the first request', () => {
  it.each([
    ['Prisma', withPrisma, { total: '10.5', receipt: { 0: 7 }, placed: when }],
    [
      'TypeORM',
      withTypeOrm,
      { placed: when, buyer: { name: 'ada', card: '42' }, title: 'For ada' },
    ],
    ['MikroORM', withMikroOrm, { total: 10, lines: [{ item: 'tea' }], owner: { name: 'ada' } }],
    ['Sequelize', withSequelize, { rows: [{ total: '10.5' }] }],
    ["Sequelize in a page's toJSON", withRenamedRows, { data: [{ name: 'ada' }] }],
    ["Drizzle, with pg's result", withDrizzle, expect.objectContaining({ rowCount: 1, rows: [] })],
  ])('on %s, with and without ClassSerializerInterceptor', async (_, open, answer) => {
    const save = vi.fn<() => Promise<unknown>>(await open());

    @Controller()
    class Orders {
      @Post('plain')
      @Once('plain', { keep: '1m' })
      async plain() {
        return save();
      }

      @Post('serialized')
      @UseInterceptors(ClassSerializerInterceptor)
      @Once('serialized', { keep: '1m' })
      async serialized() {
        return save();
      }
    }

    const store = new MemoryStore();
    const start = () => startApp({ controllers: [Orders] }, { store });
    const [first, second] = [await start(), await start()];
    for (const path of ['/plain', '/serialized']) {
      const text = await (await first.post(path)).text();
      expect(JSON.parse(text)).toEqual(answer);
      expect(await (await second.post(path)).text()).toBe(text);
    }
    expect(save).toHaveBeenCalledTimes(2);
  });
});
