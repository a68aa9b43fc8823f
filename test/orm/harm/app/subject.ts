export type Work = (tx: any) => Promise<any>;

export interface Settings {
  postgres: string;
  mysql: string;
  /** The folder of the generated Prisma client. */
  prisma: string;
  /** The names under which the drivers are installed. */
  drivers: { pg: string; mysql2: string };
}

/** One library on one database, which has the table `items (id, n)`. */
export interface Subject {
  /** What the application has as a provider. */
  client: unknown;
  transaction: (work: Work) => PromiseLike<any>;
  /** A transaction inside `tx`, which in most libraries is a savepoint. */
  nested?: (tx: any, work: Work) => PromiseLike<any>;
  /** Resolves to the rows. */
  query: (tx: any, text: string) => PromiseLike<any>;
  /** What is particular to the library. */
  uses?: Record<string, () => unknown>;
  close(): unknown;
}

export const insert = (id: number) => `INSERT INTO items VALUES (${id}, 0)`;

/** For a transaction that is begun and ended by hand. */
export async function thenEnd(work: Promise<unknown>, commit: () => any, rollBack: () => any) {
  try {
    const result = await work;
    await commit();
    return result;
  } catch (error) {
    await rollBack();
    throw error;
  }
}

export async function collect(rows: AsyncIterable<unknown>) {
  const all: unknown[] = [];
  for await (const row of rows) all.push(row);
  return all;
}

/** The result, or what an application would look at in the error. */
export async function outcomeOf(work: () => unknown) {
  try {
    return { result: await work() };
  } catch (error: any) {
    return { error: [error.constructor.name, error.code, error.message] };
  }
}

/** For a library that takes statements only as tagged templates. */
export function template(text: string) {
  return Object.freeze(Object.assign([text], { raw: Object.freeze([text]) }));
}
