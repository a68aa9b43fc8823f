import { Module } from 'node:module';
import { types } from 'node:util';
import { messageOf } from '../base/text.js';
import { followIfKnown, followKind } from '../core/transactions/follow.js';
import { kindOfShape, ownValue, storedValues } from '../core/transactions/recognise.js';
import { loadMysql2, loadPg } from '../stores/driver.js';
import { watchMysql2, watchPg } from './watch-drivers.js';

/** What locks need to know of the Nest application that they are in. */
export interface Host {
  /** Those of its controllers' and providers' classes. */
  readonly prototypes: ReadonlySet<object>;
  /** Those of the classes that providers are injected by, whatever makes them. */
  readonly tokens: readonly object[];
  /** The providers that have been made so far. */
  readonly providers: () => unknown[];
}

type Class = { readonly prototype: object };

/**
 * The generated Prisma client, and clients that are often no providers: `typeorm-transactional`
 * keeps its data sources to itself, and Objection's models their Knex.
 */
const CLIENT_FILES =
  /\.prisma|\/(?:typeorm\/entity-manager\/EntityManager|knex\/lib\/dialects\/\w+\/index)\.js$/;

/** Watches the drivers that are installed, as a library may load its own only when it first connects. */
export async function watchDrivers(warn: (message: string) => void): Promise<void> {
  const [pg, mysql2] = await Promise.allSettled([loadPg(), loadMysql2()]);
  orWarn(warn, () => {
    if (pg.status === 'fulfilled') watchPg(pg.value.Client.prototype);
    if (mysql2.status === 'fulfilled') {
      watchMysql2((Reflect.get(mysql2.value, 'Connection') as Class).prototype);
    }
  });
}

/** Follows the clients that there are so far. One that cannot be followed must not stop start-up. */
export function followClients(
  { prototypes, tokens, providers }: Host,
  warn: (message: string) => void,
): void {
  for (const prototype of [...prototypes, ...tokens]) orWarn(warn, () => followClass(prototype));
  for (const provider of providers()) {
    orWarn(warn, () => followIfKnown(provider));
    for (const value of storedValues(provider)) orWarn(warn, () => followIfKnown(value));
  }
  const { cache } = Module.createRequire(process.execPath);
  for (const path of Object.keys(cache)) {
    orWarn(warn, () => followLoaded(path.replaceAll('\\', '/'), cache[path]?.exports));
  }
}

/**
 * What CommonJS shows besides the providers: other copies of the drivers, what the application's
 * own files export, and the classes of `CLIENT_FILES`.
 */
function followLoaded(path: string, exports: unknown): void {
  if (!path.includes('/node_modules/') || CLIENT_FILES.test(path)) {
    for (const value of [exports, ...storedValues(exports)]) {
      if (types.isProxy(value) || followIfKnown(value) || typeof value !== 'function') continue;
      followClass(ownValue(value, 'prototype'));
    }
  } else if (/\/pg[^/]*\/lib\/client\.js$/.test(path) && isDriver(exports, 'getStartupConf')) {
    watchPg(exports.prototype);
  } else if (/\/mysql2[^/]*\/lib\/connection\.js$/.test(path) && isDriver(exports, 'addCommand')) {
    watchMysql2(exports.prototype);
  }
}

function isDriver(exports: unknown, member: string): exports is Class {
  return typeof exports === 'function' && member in exports.prototype;
}

function followClass(prototype: unknown): void {
  followKind(kindOfShape(prototype));
}

function orWarn(warn: (message: string) => void, work: () => unknown): void {
  try {
    work();
  } catch (error) {
    warn(`A lock in a transaction may end before the commit. ${messageOf(error)}`);
  }
}
