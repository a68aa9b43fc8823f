import assert from 'node:assert/strict';
import { now } from '../base/time.js';
import type { RecordChange, RecordStore } from '../core/store/records.js';
import type { ContractCases } from './contract-cases.js';
import { type ContractFixture, until } from './contract-fixture.js';

async function recordsOf(fixture: ContractFixture, namespace?: string): Promise<RecordStore> {
  return (await fixture.raw(undefined, namespace)).connection.records!;
}

/** A change whose value is its version, unless `more` has another. */
function change(version: string, more: Partial<RecordChange> = {}): RecordChange {
  return { name: 'r', expected: undefined, version, value: version, keep: 60_000, ...more };
}

async function valueOf(records: RecordStore, name = 'r'): Promise<string | undefined> {
  return (await records.read([name]))[0]?.value;
}

export const recordCases: ContractCases = {
  async 'changes a record only from the expected version'(fixture) {
    const [a, b] = [await recordsOf(fixture), await recordsOf(fixture)];
    assert.deepEqual(await a.write([change('v0', { expected: 'absent' })]), [false]);
    assert.deepEqual(await a.write([change('v1')]), [true]);
    assert.deepEqual(await b.write([change('v2')]), [false]);
    assert.deepEqual(await b.write([change('v3', { expected: 'V1' })]), [false]);
    assert.deepEqual(await b.write([change('v4', { expected: 'v1' })]), [true]);
    assert.deepEqual(await a.write([change('v5', { expected: 'v1' })]), [false]);
    assert.deepEqual(await a.read(['r']), [{ version: 'v4', value: 'v4' }]);
  },

  async 'answers the repeat of a change to a record as it did the first time'(fixture) {
    const records = await recordsOf(fixture);
    const deletion = change('v3', { expected: 'v2', keep: 0 });
    for (const one of [change('v1'), change('v2', { expected: 'v1' }), deletion]) {
      assert.deepEqual(await records.write([one]), [true]);
      assert.deepEqual(await records.write([one]), [true]);
    }
    assert.equal(await valueOf(records), undefined);
  },

  async 'deletes a record only at the expected version'(fixture) {
    const records = await recordsOf(fixture);
    await records.write([change('v1')]);
    assert.deepEqual(await records.write([change('v2', { expected: 'v0', keep: 0 })]), [false]);
    assert.deepEqual(await records.write([change('v3', { keep: 0 })]), [false]);
    assert.deepEqual(await records.write([change('v4', { expected: 'v1', keep: 0 })]), [true]);
    assert.deepEqual(await records.write([change('v5', { expected: 'v1' })]), [false]);
    assert.deepEqual(await records.write([change('v6')]), [true]);
  },

  async 'lets one of several rivals change a record'(fixture) {
    const rivals = await Promise.all([1, 2, 3].map(() => recordsOf(fixture)));
    let expected: string | undefined;
    for (let round = 0; round < 10; round++) {
      const answers = await Promise.all(
        rivals.map((rival, index) => rival.write([change(`v${round}.${index}`, { expected })])),
      );
      assert.equal(answers.flat().filter(Boolean).length, 1);
      expected = `v${round}.${answers.flat().indexOf(true)}`;
      for (const rival of rivals) assert.equal(await valueOf(rival), expected);
    }
  },

  async 'counts a record as absent once it has expired, and no sooner'(fixture) {
    const records = await recordsOf(fixture);
    const year = 365 * 86_400_000;
    await records.write([change('v1', { name: 'longer', keep: Math.ceil(fixture.ttl / 4) })]);
    const [start, keep] = [now(), Math.ceil(fixture.ttl / 2)];
    const expected = (await records.read(['longer']))[0]?.version;
    await records.write([change('v2', { name: 'longer', expected, keep: 10 * year })]);
    await records.write([change('v3', { keep })]);
    await until('the record expires', async () => (await valueOf(records)) === undefined);
    assert.ok(now() - start >= keep - 2);
    assert.equal(await valueOf(records, 'longer'), 'v2');
    assert.deepEqual(await records.write([change('v4', { expected: 'v3' })]), [false]);
    assert.deepEqual(await records.write([change('v5')]), [true]);
  },

  async 'compares the names of records exactly, and takes their values as text'(fixture) {
    const records = await recordsOf(fixture);
    const names = ['a', 'A', 'a.', '.', '..', 'a:b', '_', '-', '0', '__proto__', 'n'.repeat(100)];
    const values = ['', ' ', '😀\n\\"', "'; DROP TABLE locks; --", '?', '$1', '1e3', 'null', '{}'];
    const changes = names.map((name, index) =>
      change(`v${index}`.padEnd(110, '-'), { name, value: values[index % values.length]! }),
    );
    for (const one of changes) assert.deepEqual(await records.write([one]), [true]);
    for (const { name, version, value } of changes) {
      assert.deepEqual(await records.read([name]), [{ version, value }]);
    }
  },

  async 'answers a batch of records each in its place, large ones too'(fixture) {
    const { connection } = await fixture.raw();
    const records = connection.records!;
    const names = Array.from({ length: 10_000 }, (_, index) => `r${index}`).filter(
      (name) => connection.partitionOf?.(name) === connection.partitionOf?.('r0'),
    );
    const changes = names.slice(0, 128).map((name, index) =>
      change(`v${index}`, {
        name,
        expected: index % 3 === 2 ? 'absent' : undefined,
        ...(index < 7 && { value: `${index}"\\${'€'.repeat(99_999)}` }),
      }),
    );
    const made = changes.map(({ expected }) => expected === undefined);
    assert.deepEqual(await records.write(changes), made);
    const found = await records.read(changes.map(({ name }) => name));
    const wanted = changes.map(({ value }, index) => (made[index] ? value : undefined));
    assert.ok(wanted.every((value, index) => value === found[index]?.value));
  },

  async 'keeps records apart from tickets and from other namespaces'(fixture) {
    const [records, locker] = [await recordsOf(fixture), await fixture.instance()];
    await records.write([change('v1', { name: 'x:r' })]);
    assert.deepEqual(await locker.list(), []);
    await locker.withLock('x:r', () => {}, locker.settings({ wait: 0 }));
    assert.equal(await valueOf(records, 'x:r'), 'v1');
    for (const namespace of [`${fixture.namespace}:x`, fixture.namespace.toUpperCase()]) {
      const other = await recordsOf(fixture, namespace);
      for (const name of ['r', 'x:r']) assert.equal(await valueOf(other, name), undefined);
    }
  },
};
