import type { ServerResponse } from 'node:http';
import { types } from 'node:util';
import {
  type CallHandler,
  type ExecutionContext,
  type NestInterceptor,
  UseInterceptors,
} from '@nestjs/common';
import { METHOD_METADATA } from '@nestjs/common/constants.js';
import { MetadataScanner } from '@nestjs/core';
import { catchError, Observable, tap } from 'rxjs';
import { LockBusyError } from '../../base/errors.js';
import { DecoratedMethod } from '../decorators/decorated-method.js';
import { disguise, type Method } from '../method.js';
import { throwFor } from './client-errors.js';
import { sendRetryAfter, serveClient } from './http.js';
import { replaying } from './once-route.js';
import { documentConflict } from './swagger.js';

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
/** Applications may share a class, and classes a method. */
const prepared = new WeakSet<object>();

/**
 * Prepares the handlers among a class's methods. A route under `@Once` gets an interceptor, and so does
 * a handler that is no route. A global one would slow every route, and would reach neither gateways
 * nor the microservices of a hybrid application.
 */
export function prepareHandlers(prototype: object): void {
  for (const name of new MetadataScanner().getAllMethodNames(prototype)) {
    const method = Reflect.get(prototype, name) as Method;
    const has = (key: string): boolean => Reflect.hasMetadata(key, method);
    const ours = has(METHOD_METADATA)
      ? DecoratedMethod.of(prototype).filter(({ site }) => site.property === name)
      : [];
    if (ours.some(({ mayConflict }) => mayConflict)) documentConflict(prototype, name, method);
    if (prepared.has(method)) continue;
    const bind = (needed: NestInterceptor): void => {
      prepared.add(method);
      UseInterceptors(needed)(prototype, name, { value: method });
    };
    if (FIELD_RESOLVERS.some(has)) {
      const value = hidingDetail(method);
      prepared.add(value);
      Object.defineProperty(prototype, name, { value, writable: true, configurable: true });
    } else if (HANDLERS.some(has)) bind(interceptor);
    if (ours.some(({ plan }) => plan.replays)) bind(replaying(ours.map(({ site }) => site)));
  }
}

function hidingDetail(resolver: Method): Method {
  const hide = (error: unknown): Promise<never> => throwFor('graphql', error);
  return disguise(resolver, function (...args) {
    const result = resolver.apply(this, args);
    return types.isPromise(result) ? result.catch(hide) : result;
  });
}
