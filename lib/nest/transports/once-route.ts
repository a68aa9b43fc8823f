import { AsyncLocalStorage } from 'node:async_hooks';
import type { OutgoingHttpHeaders, ServerResponse } from 'node:http';
import { isDeepStrictEqual } from 'node:util';
import type { CallHandler, ExecutionContext, NestInterceptor } from '@nestjs/common';
import {
  METHOD_METADATA,
  RESPONSE_PASSTHROUGH_METADATA,
  ROUTE_ARGS_METADATA,
} from '@nestjs/common/constants.js';
import { RouteParamtypes } from '@nestjs/common/enums/route-paramtypes.enum.js';
import { finalize, Observable } from 'rxjs';
import type { Entry, ResponseHead } from '../../patterns/once/entry.js';
import type { Handler, MethodSite } from '../method.js';

/** What Express's response and Fastify's reply have in common. Fastify's wraps Node's own. */
interface Response {
  readonly raw?: ServerResponse;
  readonly statusCode: number;
  status(code: number): unknown;
  getHeaders(): OutgoingHttpHeaders;
  removeHeader(name: string): unknown;
}

const DECLARED = Symbol('a method under @Once with a key');
const STATUS = ':status';

const requests = new AsyncLocalStorage<OnceRequest | undefined>();

/** A method under `@Once`. If it is a route, a retry gets the first status and headers too. */
export class OnceRoute implements NestInterceptor {
  private constructor(private readonly site: MethodSite) {}

  static declare(site: MethodSite): OnceRoute {
    const known = Reflect.getOwnMetadata(DECLARED, site.target, site.property) as OnceRoute;
    const route = known ?? new OnceRoute(site);
    Reflect.defineMetadata(DECLARED, route, site.target, site.property);
    return route;
  }

  /** The interceptor that a handler needs, if it is such a route. */
  static of({ prototype, name, method }: Handler): OnceRoute | undefined {
    if (!Reflect.hasMetadata(METHOD_METADATA, method)) return undefined;
    return Reflect.getMetadata(DECLARED, prototype, name) as OnceRoute | undefined;
  }

  /** Nest sends nothing for a route that takes over the response, so a retry would hang. */
  static assertReplayable(site: MethodSite): void {
    const { target, property } = site;
    const isRoute = Reflect.hasMetadata(METHOD_METADATA, Reflect.get(target, property) as object);
    const { RESPONSE, NEXT } = RouteParamtypes;
    if (!isRoute || !(takes(site, RESPONSE) || takes(site, NEXT))) return;
    if (Reflect.getMetadata(RESPONSE_PASSTHROUGH_METADATA, target.constructor, property)) return;
    throw new Error(
      'a route that answers by itself, through @Res() or @Next(), cannot be replayed. Use @Res({ passthrough: true }) for the status and headers, and return the body.',
    );
  }

  /** The request that Nest is calling the method for. Other methods on its way get none. */
  get request(): OnceRequest | undefined {
    const request = requests.getStore();
    return request?.route === this ? request : undefined;
  }

  intercept(context: ExecutionContext, next: CallHandler): Observable<unknown> {
    if (context.getType() !== 'http') return next.handle();
    const response = context.switchToHttp().getResponse<Response>();
    const request = new OnceRequest(this, response, takes(this.site, RouteParamtypes.RESPONSE));
    return new Observable((subscriber) =>
      requests.run(request, () => next.handle().subscribe(subscriber)),
    ).pipe(finalize(() => request.abandon()));
  }
}

/** One request of such a route. It notes what the method does to the response, or does that again. */
export class OnceRequest {
  private readonly raw: ServerResponse;
  private readonly changes: ResponseHead = {};
  /** What later changes are compared with. There is none while they would not be the method's. */
  private before: ResponseHead | undefined;
  private abandoned = false;

  constructor(
    readonly route: OnceRoute,
    private readonly response: Response,
    private readonly methodHasResponse: boolean,
  ) {
    this.raw = response.raw ?? (response as unknown as ServerResponse);
  }

  /** Runs the method. If that calls itself, the inner call is no answer to the request. */
  run<T>(body: () => T): T {
    if (this.methodHasResponse && (!this.abandoned || this.raw.writableEnded || this.raw.destroyed))
      this.before = this.head();
    return requests.run(undefined, body);
  }

  /** What is stored beside the method's result. */
  fieldsFor(result: unknown): Entry {
    if (!this.methodHasResponse) return {};
    // With a result to send, it is more likely a middleware's timeout that has answered.
    const hasResult = result !== undefined && result !== this.response;
    if (this.raw.headersSent && !this.abandoned) {
      return hasResult ? {} : { refused: 'the route sent the answer by itself' };
    }
    this.noteChanges();
    return { response: this.changes };
  }

  replay({ response: head }: Entry): void {
    const { response, raw } = this;
    if (raw.headersSent) return;
    for (const [name, value] of Object.entries({ ...head, 'Idempotent-Replayed': 'true' })) {
      if (name === STATUS) {
        response.status(Number(value));
        continue;
      }
      // Fastify has headers of its own, which would win over those of Node's response.
      response.removeHeader(name);
      if (value !== null) raw.setHeader(name, value);
    }
  }

  /** Nest waits for the method no longer, as after a timeout. The error that it sends is left out. */
  abandon(): void {
    this.abandoned = true;
    if (!this.before) return;
    this.noteChanges();
    this.before = undefined;
    const goOn = (): void => void (this.before = this.head());
    if (this.raw.destroyed) setImmediate(goOn);
    else this.raw.once('close', goOn);
  }

  private noteChanges(): void {
    const { before } = this;
    if (!before) return;
    const now = this.head();
    for (const name of Object.keys({ ...before, ...now })) {
      if (!isDeepStrictEqual(before[name], now[name])) this.changes[name] = now[name] ?? null;
    }
  }

  /** A cookie may be a session, which must reach neither the store nor another client. */
  private head(): ResponseHead {
    const { 'set-cookie': _cookies, ...headers } = this.response.getHeaders();
    // A copy, as Node adds to a header's list in place.
    return JSON.parse(
      JSON.stringify({ [STATUS]: this.response.statusCode, ...headers }),
    ) as ResponseHead;
  }
}

function takes({ target, property }: MethodSite, kind: RouteParamtypes): boolean {
  const slots = Reflect.getMetadata(ROUTE_ARGS_METADATA, target.constructor, property) as object;
  return Object.keys(slots ?? {}).some((slot) => slot.startsWith(`${kind}:`));
}
