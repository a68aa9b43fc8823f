import { readdirSync } from 'node:fs';
import { basename } from 'node:path';
import type { Suite } from '../suite.js';
import type { Selection } from './run-suite.js';

export interface Filters {
  readonly suite?: string[];
  readonly row?: string[];
  readonly contender?: string[];
  readonly wide?: boolean;
}

/** Every suite in the `suites` folder, in the order of the report. */
export async function findSuites(): Promise<Selection[]> {
  const folder = new URL('../suites/', import.meta.url);
  const suites = readdirSync(folder).map(async (entry) => {
    const file = new URL(entry, folder).href;
    const { default: suite } = (await import(file)) as { default: Suite };
    return { ...suite, file, name: basename(entry, '.ts') };
  });
  return (await Promise.all(suites)).sort((a, b) => a.order - b.order);
}

/** Applies the filters. A name that matches nothing is an error that lists the choices. */
export function select(all: readonly Selection[], filters: Filters): Selection[] {
  const suites = all.filter(named('suite', filters.suite, all));
  const rows = suites.flatMap((suite) => suite.rows);
  const contenders = suites.flatMap((suite) => suite.contenders);
  const isRow = named('row', filters.row, rows);
  const isContender = named('contender', filters.contender, contenders);
  return suites
    .map((suite) => {
      const chosen = suite.rows.filter(isRow);
      // A suite that has only wide rows is not named in order to run none of them.
      const allWide = filters.suite && chosen.every(({ wide }) => wide);
      return {
        ...suite,
        rows: chosen.filter(({ wide }) => !wide || filters.wide || filters.row || allWide),
        contenders: suite.contenders.filter(isContender),
      };
    })
    .filter((suite) => suite.rows.length > 0);
}

function named(
  kind: string,
  wanted: readonly string[] | undefined,
  items: readonly { name: string }[],
): (item: { name: string }) => boolean {
  const names = new Set(items.map(({ name }) => name));
  const unknown = wanted?.find((name) => !names.has(name));
  if (unknown !== undefined) {
    throw new RangeError(`There is no ${kind} "${unknown}". Use ${[...names].join(', ')}.`);
  }
  return ({ name }) => wanted?.includes(name) ?? true;
}
