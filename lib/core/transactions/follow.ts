import { types } from 'node:util';
import { LockConfigError } from '../../base/errors.js';
import { messageOf, quote } from '../../base/text.js';
import { LIBRARIES, prisma } from './libraries.js';
import type { Library } from './library.js';
import { hasMethod, isObject, type Kind, kindOf, ownerOf, ownValue } from './recognise.js';
import { CallbackCall, HandleCall } from './transaction-call.js';
import { around, harmless, type Method, wrap } from './wrap.js';

/** The library of each callback that stands in for a user's. A method may pass one on to itself. */
const callbacks = new WeakMap<object, Library>();

/** Follows the transactions of a known library's client, and says whether it is one. */
export function followIfKnown(client: unknown): boolean {
  const kind = kindOf(client);
  const isKnown = followKind(kind, client as object);
  return followBound(client, kind) || isKnown;
}

/** The same for a class, before there is any instance of it. */
export function followKind(kind: Kind | undefined, client?: object): boolean {
  if (!kind || !(kind.hasMethod || kind.leadsTo)) return false;
  const { library, shape, leadsTo } = kind;
  try {
    if (!leadsTo) followAt(ownerOf(shape, library.method), library, library.method);
    for (const member of leadsTo ?? []) {
      if (hasMethod(shape, member)) followThrough(ownerOf(shape, member), member);
      else if (client) [storedAt(client, member)].flat().forEach(followIfKnown);
    }
  } catch (error) {
    throw new LockConfigError(
      `Locks cannot follow the transactions of this ${library.name} client: ${messageOf(error)}`,
      error,
    );
  }
  return true;
}

/** Follows a known library's client, or any `method` that takes a callback and settles after the commit. */
export function follow(client: unknown, method?: string): void {
  const usual = (kindOf(client)?.library ?? prisma).method;
  if ((method ?? usual) === usual && followIfKnown(client)) return;
  if (method === undefined) {
    const names = LIBRARIES.map(({ name }) => name).join(', ');
    throw new LockConfigError(
      `follow() knows the clients of ${names}, and this is none of them. For another library, name its transaction method too, as in follow(client, 'transaction').`,
    );
  }
  if (!isObject(client) || !hasMethod(client, method)) {
    throw new LockConfigError(
      `follow() was given a client with no method ${quote(String(method))}. If that is a getter, follow the client behind it.`,
    );
  }
  // A transaction that is begun inside another may be a savepoint for all that we know. So each
  // counts as a database of its own, and the inner one's locks are kept until both have ended.
  const databaseOf = (): object => ({});
  followAt(client, { name: method, method, members: [], databaseOf, savepoints: [method] }, method);
}

/** `path` has dots between the names. */
function storedAt(client: object, path: string): unknown {
  return path.split('.').reduce((holder, name) => ownValue(Object(holder), name) as object, client);
}

/** A service that did `this.$transaction = client.$transaction.bind(client)` before we came. */
function followBound(service: unknown, kind: Kind | undefined): boolean {
  const owner = types.isProxy(service) ? behindProxy(service as object, kind) : service;
  const method = isObject(owner) && ownValue(owner, prisma.method);
  if (typeof method !== 'function' || !method.name.startsWith('bound ')) return false;
  followAt(owner as object, prisma, prisma.method);
  return true;
}

/** A Prisma client's proxy hides which members have getters. One of our own shows the object behind it. */
function behindProxy(client: object, kind: Kind | undefined): object | undefined {
  if (kind?.library !== prisma || !kind.hasMethod || !('$connect' in client)) return undefined;
  const name = Symbol();
  let target: object | undefined;
  function get(this: object): void {
    target = ownerOf(this, prisma.method);
  }
  if (Reflect.defineProperty(client, name, { get, configurable: true })) Reflect.get(client, name);
  Reflect.deleteProperty(client, name);
  return target;
}

function followAt(owner: object, library: Library, method: string): void {
  wrap(owner, method, (call, args, receiver) => {
    const place = args.findLastIndex((arg) => typeof arg === 'function');
    if (place < 0 || callbacks.get(args[place] as Method) === library) return call(...args);
    if (isResolver(args[place] as Method)) return call(...args);
    const Call = library.endings ? HandleCall : CallbackCall;
    const transaction = new Call(library, receiver ?? owner, args);
    const callback = around(args[place] as Method, (body, given) => {
      followHandle(given[0], library);
      return transaction.runCallback(() => body(...given), given[0]);
    });
    callbacks.set(callback, library);
    return transaction.run(() => call(...args.with(place, callback)));
  });
}

/** Knex begins one by hand with a promise's `resolve` as the callback. MikroORM may be its owner. */
function isResolver(callback: Method): boolean {
  if (callback.name !== '' || types.isProxy(callback)) return false;
  return Function.prototype.toString.call(callback).endsWith('{ [native code] }');
}

/** A transaction's handle may have a method of its own for savepoints. */
function followHandle(handle: unknown, library: Library): void {
  harmless(() => {
    if (!library.savepoints) followIfKnown(handle);
    for (const method of library.savepoints ?? []) {
      if (hasMethod(handle as object, method)) followAt(handle as object, library, method);
    }
  });
}

/** Follows what a method returns, or gives to its callback. */
function followThrough(owner: object, method: string): void {
  const followed = (value: unknown): unknown => (harmless(() => followIfKnown(value)), value);
  const following = (arg: unknown): unknown =>
    typeof arg === 'function'
      ? around(arg as Method, (body, given) => body(...given.map(followed)))
      : arg;
  wrap(owner, method, (call, args) => {
    const result = call(...args.map(following));
    return types.isPromise(result) ? result.then(followed) : followed(result);
  });
}
