import { AsyncLocalStorage } from 'node:async_hooks';
import { finished } from 'node:stream/promises';
import type { NestInterceptor } from '@nestjs/common';
import {
  METHOD_METADATA,
  RESPONSE_PASSTHROUGH_METADATA,
  ROUTE_ARGS_METADATA,
} from '@nestjs/common/constants.js';
import { RouteParamtypes } from '@nestjs/common/enums/route-paramtypes.enum.js';
import { concatMap, Observable } from 'rxjs';
import { LockError, logError } from '../../base/lock-error.js';
import { type Entry, refusalOf, type SentBody } from '../../patterns/once/entry.js';
import type { MethodSite } from '../method.js';
import { rawOf, type Response, ResponseRecorder } from './response-recorder.js';

const NO_ANSWER =
  'This request has already been carried out. Its answer was a stream or could not be stored, and cannot be sent again.';

const requests = new AsyncLocalStorage<OnceRequest | undefined>();

/** The interceptor of a route under `@Once`, by which a retry gets the first status and headers too. */
export function replaying(route: readonly MethodSite[]): NestInterceptor {
  return {
    intercept(context, next) {
      if (context.getType() !== 'http') return next.handle();
      const request = new OnceRequest(route, context.switchToHttp().getResponse<Response>());
      return new Observable((subscriber) =>
        requests.run(request, () => next.handle().subscribe(subscriber)),
      ).pipe(concatMap(async (result) => request.sending?.then(() => result) ?? result));
    },
  };
}

/** The request that Nest is calling the method for. Other methods on its way get none. */
export function requestFor(site: MethodSite): OnceRequest | undefined {
  const request = requests.getStore();
  return request?.route.includes(site) ? request : undefined;
}

/** Nest sends nothing for a route that takes over the response, so a retry would hang. */
export function assertReplayable(site: MethodSite): void {
  const { target, property } = site;
  const isRoute = Reflect.hasMetadata(METHOD_METADATA, Reflect.get(target, property) as object);
  const { RESPONSE, NEXT } = RouteParamtypes;
  if (!isRoute || !(takes(site, RESPONSE) || takes(site, NEXT))) return;
  if (Reflect.getMetadata(RESPONSE_PASSTHROUGH_METADATA, target.constructor, property)) return;
  throw new Error(
    'a route that answers by itself, through @Res() or @Next(), cannot be replayed. Use @Res({ passthrough: true }) for the status and headers, and return the body.',
  );
}

/** One request of such a route. It notes what the method does to the response, or does that again. */
class OnceRequest {
  /** Settles once a replayed body has gone. Before that, Fastify would take Nest's empty one too. */
  sending: Promise<void> | undefined;
  private recorder: ResponseRecorder | undefined;

  constructor(
    /** The decorators on the route's method. */
    readonly route: readonly MethodSite[],
    private readonly response: Response,
  ) {}

  /** Runs the method. If that calls itself, the inner call is no answer to the request. */
  async run(args: unknown[], body: (args: unknown[]) => Promise<unknown>): Promise<unknown> {
    const { response } = this;
    if (!args.includes(response)) return await requests.run(undefined, body, args);
    const { standIn } = (this.recorder = new ResponseRecorder(response));
    const given = args.map((arg) => (arg === response ? standIn : arg));
    const result = await requests.run(undefined, body, given);
    // As from `return response.send()`.
    return result === standIn ? undefined : result;
  }

  /** What is stored beside the method's result. */
  fields(): Entry {
    return this.recorder?.fields() ?? {};
  }

  replay(entry: Entry, key: string): void {
    const cause = refusalOf(entry, key);
    if (cause) {
      logError(cause);
      // A 500 would invite more retries, and would not say that the work is done.
      throw new LockError(cause.message, { status: 410, response: NO_ANSWER, cause });
    }
    const { response } = this;
    const raw = rawOf(response);
    if (raw.headersSent) return;
    const { status, set = {}, added = {}, sent } = entry.response ?? {};
    const put = (name: string, value: string | number | string[] | null): void => {
      // Fastify has headers of its own, which would win over those of Node's response.
      response.removeHeader(name);
      if (value !== null) raw.setHeader(name, value);
    };
    if (status !== undefined) response.status(status);
    for (const [name, value] of Object.entries(set)) put(name, value);
    for (const [name, values] of Object.entries(added)) {
      put(name, [response.getHeader(name) ?? [], values].flat().map(String));
    }
    put('Idempotent-Replayed', 'true');
    if (!sent) return;
    this.send(sent);
    this.sending = finished(raw, { readable: false }).catch(() => {});
  }

  private send({ text, bytes, json, end }: SentBody): void {
    const { response } = this;
    if (end !== undefined) rawOf(response).end(end, 'base64');
    else if (bytes !== undefined) response.send(Buffer.from(bytes, 'base64'));
    else if (json === undefined) response.send(text);
    else if (response.json) response.json(JSON.parse(json));
    else response.send(JSON.parse(json));
  }
}

function takes({ target, property }: MethodSite, kind: RouteParamtypes): boolean {
  const slots = Reflect.getMetadata(ROUTE_ARGS_METADATA, target.constructor, property) as object;
  return Object.keys(slots ?? {}).some((slot) => slot.startsWith(`${kind}:`));
}
