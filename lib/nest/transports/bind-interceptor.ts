import { types } from 'node:util';
import { UseInterceptors } from '@nestjs/common';
import { disguise, type Handler, type Method } from '../method.js';
import { throwFor } from './client-errors.js';
import { LockInterceptor } from './lock.interceptor.js';
import { OnceRoute } from './once-route.js';

/** What `@MessagePattern`, `@EventPattern`, `@SubscribeMessage` and resolvers leave on a method. */
const HANDLERS = ['microservices:pattern', 'websockets:message_mapping', 'graphql:resolver_type'];
/** By default, Nest runs no interceptor for these resolvers. */
const FIELD_RESOLVERS = ['graphql:resolve_property', 'graphql:resolve_reference'];

const interceptor = new LockInterceptor();
const bound = new WeakSet<object>();

/**
 * Binds an interceptor to a route under `@Once`, or to a handler that is no route. A global one would
 * slow every route, and would reach neither gateways nor the microservices of a hybrid application.
 */
export function bindInterceptor(handler: Handler): void {
  const { prototype, name, method } = handler;
  if (bound.has(method)) return;
  const has = (key: string): boolean => Reflect.hasMetadata(key, method);
  if (FIELD_RESOLVERS.some(has)) {
    const value = hidingDetail(method);
    bound.add(value);
    Object.defineProperty(prototype, name, { value, writable: true, configurable: true });
    return;
  }
  const needed = [HANDLERS.some(has) ? interceptor : [], OnceRoute.of(handler) ?? []].flat();
  if (needed.length === 0) return;
  bound.add(method);
  UseInterceptors(...needed)(prototype, name, { value: method });
}

function hidingDetail(resolver: Method): Method {
  const hide = (error: unknown): Promise<never> => throwFor('graphql', error);
  return disguise(resolver, function (...args) {
    const result = resolver.apply(this, args);
    return types.isPromise(result) ? result.catch(hide) : result;
  });
}
