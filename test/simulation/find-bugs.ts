// npm run simulate:bugs: puts each bug into a temporary bundle, and looks for a seed that shows it.
import { BUGS } from './bugs.js';
import { search } from './search.js';

const MOST_SEEDS = 50_000;

for (const bug of BUGS) {
  let found: string | undefined;
  await search({
    from: 1,
    count: MOST_SEEDS,
    threads: 1,
    bug,
    report({ seed, violation }) {
      if (violation) found = `seed ${seed}: ${violation}`;
      return !found;
    },
  });
  console.log(`${bug.name}\n  ${found ?? `NOT FOUND in ${MOST_SEEDS} seeds`}`);
  if (!found) process.exitCode = 1;
}
