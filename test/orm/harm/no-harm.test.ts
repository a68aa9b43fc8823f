// One application in several processes. What it does without the module is the measure.
import { afterAll, beforeAll, describe, expect, it } from 'vitest';
import type { Start } from './app/main.js';
import { type Build, type Lab, openLab, type Run } from './lab.js';

/** These use the drivers that they are given. */
const ON_ANY_DRIVER = [
  'pg',
  'mysql2',
  'typeorm',
  'typeorm onMysql',
  'sequelize',
  'sequelize onMysql',
  'kysely',
  'drizzle',
  'drizzle replicated',
];
const ON_WATCHED_DRIVERS = [
  ...ON_ANY_DRIVER,
  'prisma',
  'sequelize7',
  'mikro-orm',
  'knex',
  'objection',
  'pg-promise',
];
const ALL = [...ON_WATCHED_DRIVERS, 'postgres', 'postgres underDrizzle'];

let lab: Lab;
beforeAll(async () => void (lab = await openLab()));
afterAll(() => lab?.close());

/** The builds differ only in how they load the same libraries, so one run serves as the measure of several. */
function compare(builds: [string, Build, Partial<Start>][], start: Partial<Start>) {
  const expected = new Map<string, Awaited<ReturnType<Run['use']>>>();
  beforeAll(async () => {
    const plain = await lab.run(lab.build('tsc'), false, start);
    for (const subject of start.subjects!) expected.set(subject, await plain.use(subject));
    plain.stop();
  });

  describe.each(builds)('%s', (_, build, changes) => {
    const subjects = changes.subjects ?? start.subjects!;
    let run: Run;
    beforeAll(async () => {
      run = await lab.run(lab.build(build), true, { ...start, ...changes });
      return run.stop;
    });

    it.each(subjects)(
      '%s gives the same results and errors, and sends the same',
      async (subject) => {
        const { outcomes, sent } = await run.use(subject);
        expect(outcomes.commit).toEqual({ result: 'done', rows: [{ id: 1, n: 0 }] });
        expect(outcomes).toEqual(expected.get(subject)!.outcomes);
        expect(sent.join()).toContain('INSERT INTO items');
        expect(sent).toEqual(expected.get(subject)!.sent);
      },
    );

    it.each(subjects)('%s loses no update, and counts only a committed run', async (subject) => {
      expect(await run.lock(subject)).toEqual({ total: 20, rows: 1 });
    });
  });
}

describe('the current drivers', () => {
  compare(
    [
      ['built by tsc', 'tsc', {}],
      ['as ES modules', 'ES modules', {}],
      [
        'built by SWC, with no client as a provider',
        'SWC',
        { provided: false, subjects: ON_WATCHED_DRIVERS },
      ],
    ],
    { subjects: ALL },
  );
});

describe('the oldest drivers', () => {
  const drivers = { pg: 'pg-oldest', mysql2: 'mysql2-oldest' };
  compare([['with no client as a provider', 'tsc', { provided: false }]], {
    drivers,
    subjects: ON_ANY_DRIVER,
  });
});
