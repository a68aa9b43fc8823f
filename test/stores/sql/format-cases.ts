import { expect, it } from 'vitest';
import { openInstance } from '../../support/instance.js';
import { type Database, keyRows, ownTable } from './support.js';

const DAY = 86_400_000;

/** What is in the table. Instances of different versions share it, so all of this has to stay. */
export function formatCases(database: Database) {
  const { query, bytes } = database;
  const rowsOf = async (table: string) => {
    const rows = await query(`SELECT name, stamp, queue FROM ${table} ORDER BY name`);
    return rows.map(({ name, stamp, queue }) => {
      return { name: name.toString('latin1'), stamp: Number(stamp), text: String(queue) };
    });
  };
  const apart = (name: string) => bytes(Buffer.from(`\xff${name}`, 'latin1').toString('hex'));

  it("keeps all but the keys' rows behind the byte 255", async () => {
    const { table, raw } = ownTable(database);
    const client = await raw(60_000);
    for (let serial = 1; serial <= 20; serial++) await client.send('queue', serial, 'k');
    await client.send('renew', 20, 'k');
    const change = { name: 'r', expected: undefined, version: 'v1', value: 'a b', keep: DAY };
    await client.connection.records!.write([change]);

    const { id } = client.ticket(20, 'k');
    const rows = await rowsOf(table);
    expect(rows.map(({ name, text }) => [name, text])).toEqual([
      ['lock/k', expect.stringContaining('"tickets":')],
      [`\xff/instance/lock/${id.slice(0, -3)}`, '60000'],
      [`\xff/lease/${id}`, '60000'],
      ['\xff/record/lock/r', 'v1 a b'],
      [
        '\xffmarker',
        expect.stringMatching(
          /^\{"server":"[^"]+","since":\d{13},"leases":\[\](,"run":"[\d.]+")?\}$/,
        ),
      ],
    ]);
    expect(Math.abs(rows[3].stamp / 1000 - Date.now() - DAY)).toBeLessThan(60_000);
  });

  it('patches a queue, and marks a reservation, in the JSON that every version reads', async () => {
    const { table, raw } = ownTable(database);
    const [a, b] = [await raw(), await raw()];
    await a.send('queue', 1, 'k');
    const reserved = await a.connection.reservations!.extend(a.ticket(1, 'k'), DAY);
    await b.send('queue', 1, 'k', Infinity);

    const [{ text, stamp }] = await rowsOf(table);
    const { floor, issued, tickets } = JSON.parse(text);
    const time = expect.toSatisfy((value: number) => Math.abs(value - Date.now()) < 120_000);
    const { token, ends } = reserved as { token: number; ends: number };
    expect(text).toBe(JSON.stringify({ floor, issued, tickets }));
    expect(tickets).toEqual([
      [a.ticket(1, 'k').id, 1, 'granted', token, time, ends, -1],
      [b.ticket(1, 'k').id, null, 'waiting', Math.max(floor, stamp) + issued, time, time, 1],
    ]);
    expect(tickets[1][3]).toBeGreaterThan(token);
  });

  it('keeps a reservation through a renewal that comes late', async () => {
    const client = await ownTable(database).raw();
    await client.send('queue', 1, 'k');
    const reserved = await client.connection.reservations!.extend(client.ticket(1, 'k'), DAY);
    expect((await client.send('renew', 1, 'k')).state).toBe('granted');
    const [{ reservedUntil }] = await client.connection.inspect('k');
    expect(reserved).toMatchObject({ ends: reservedUntil });
  });

  it('sweeps out expired records and reservations, and leaves the live ones', async () => {
    const { table, store, raw } = ownTable(database);
    const client = await raw();
    const changes = Array.from({ length: 1500 }, (_, at) => {
      return { name: `r${at}`, expected: undefined, version: 'v', value: '', keep: at ? 1 : DAY };
    });
    await client.connection.records!.write(changes);
    for (const [serial, key] of ['brief', 'long'].entries())
      await client.send('queue', serial, key);
    const reservations = client.connection.reservations!;
    await reservations.extend(client.ticket(1, 'long'), DAY);
    const brief = (await reservations.extend(client.ticket(0, 'brief'), 0)) as any;
    await reservations.shorten(client.ticket(0, 'brief'), brief.ends, brief.now + 300);
    await client.connection.close();

    const sweepers = [
      await openInstance(store, { ttl: 500 }),
      await openInstance(store, { ttl: 500 }),
    ];
    const records = `SELECT 1 FROM ${table} WHERE name > ${apart('/record')} AND name < ${apart('0')}`;
    await expect.poll(() => query(records)).toHaveLength(1);
    await expect.poll(() => query(keyRows(table))).toHaveLength(1);
    await Promise.all(sweepers.map((sweeper) => sweeper.close()));
    const names = (await rowsOf(table)).map(({ name }) => name);
    expect(names.filter((name) => !name.includes('instance'))).toEqual([
      'lock/long',
      '\xff/record/lock/r0',
      '\xffmarker',
      '\xffsweep',
    ]);
  });
}
