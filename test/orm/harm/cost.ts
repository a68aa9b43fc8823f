// The processor time of one statement outside any lock, with and without the module. Run:
//
//   npx tsx test/orm/harm/cost.ts
import { median } from 'simple-statistics';
import { openLab } from './lab.js';

const [WARM_UP, ROUNDS, STATEMENTS] = [6, 15, 200];
const subjects = ['pg', 'mysql2'];

const lab = await openLab();
try {
  const folder = lab.build('tsc');
  const table: object[] = [];
  for (const traced of [false, true]) {
    const runs = await Promise.all([
      lab.run(folder, false, { subjects, traced }),
      lab.run(folder, true, { subjects, traced, transactions: false }),
      lab.run(folder, true, { subjects, traced }),
    ]);
    for (const driver of subjects) {
      for (const inTransaction of [false, true]) {
        const times = runs.map((): number[] => []);
        // In turns, so that a busy machine slows all alike.
        for (let round = -WARM_UP; round < ROUNDS; round++) {
          for (const [place, { ask }] of runs.entries()) {
            const { microseconds, spans } = await ask('send', [driver, STATEMENTS, inTransaction]);
            if (traced && spans === 0) throw new Error(`${driver} is not traced.`);
            if (round >= 0) times[place]!.push(microseconds);
          }
        }
        const [plain, unwatched, watched] = times.map((all) => Number(median(all).toFixed(1)));
        table.push({
          driver,
          traced,
          inTransaction,
          'no module, µs': plain,
          'transactions: false': unwatched,
          module: watched,
        });
      }
    }
    for (const run of runs) run.stop();
  }
  console.table(table);
} finally {
  await lab.close();
}
