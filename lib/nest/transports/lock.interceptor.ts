import type { ServerResponse } from 'node:http';
import { types } from 'node:util';
import {
  type CallHandler,
  type ExecutionContext,
  type NestInterceptor,
  UseInterceptors,
} from '@nestjs/common';
import { catchError, Observable, tap } from 'rxjs';
import { LockBusyError } from '../../base/errors.js';
import { disguise, type Handler, type Method } from '../method.js';
import { throwFor } from './client-errors.js';
import { sendRetryAfter, serveClient } from './http.js';
import { OnceRoute } from './once-route.js';

/**
 * Connects locks to the transport that a call came in on. It gives a lock's error the form that the
 * transport's clients expect, sends `Retry-After`, and notices an HTTP client that disconnects. The
 * module binds it wherever it is needed.
 *
 * The decorators take the lock themselves, as an interceptor misses services, sees arguments before
 * pipes, and ends on a timeout while the handler still runs.
 */
export class LockInterceptor implements NestInterceptor {
  /** `retryAfter` is the module's, in milliseconds. */
  constructor(private readonly retryAfter?: number) {}

  /** Nest calls it around a handler. */
  intercept(context: ExecutionContext, next: CallHandler): Observable<unknown> {
    const transport = context.getType<string>();
    if (transport === 'http') return this.interceptHttp(context, next);
    return next.handle().pipe(catchError((error) => throwFor(transport, error)));
  }

  private interceptHttp(context: ExecutionContext, next: CallHandler): Observable<unknown> {
    // Fastify wraps Node's response, and Express extends it.
    const reply = context.switchToHttp().getResponse<ServerResponse & { raw?: ServerResponse }>();
    const response = reply.raw ?? reply;
    const error = (cause: unknown): void => {
      if (cause instanceof LockBusyError) sendRetryAfter(response, cause, this.retryAfter);
    };
    return new Observable((subscriber) =>
      serveClient(response, () => next.handle().subscribe(subscriber)),
    ).pipe(tap({ error }));
  }
}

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
