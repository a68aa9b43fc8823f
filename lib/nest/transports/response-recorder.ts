import { type OutgoingHttpHeader, ServerResponse } from 'node:http';
import type { Entry, SentBody } from '../../patterns/once/entry.js';

/** What Express's response and Fastify's reply have in common. Fastify's wraps Node's own. */
export interface Response {
  readonly raw?: ServerResponse;
  status(code: number): unknown;
  getHeader(name: string): OutgoingHttpHeader | undefined;
  removeHeader(name: string): unknown;
  send(body?: unknown): unknown;
  json?(body: unknown): unknown;
}

export function rawOf(response: Response): ServerResponse {
  return response.raw ?? (response as unknown as ServerResponse);
}

/**
 * Gives a method a stand-in for its response, and records what it does through that. Middleware
 * and interceptors have the real one, so nothing of theirs is recorded.
 */
export class ResponseRecorder {
  readonly standIn: object;
  private readonly raw: ServerResponse;
  private readonly rawStandIn: object;
  private readonly firstStatus: number;
  private status: number | undefined;
  private readonly set = new Map<string, OutgoingHttpHeader | null>();
  private readonly added = new Map<string, string[]>();
  /** What the method saw of each header that it has read and not set since. */
  private readonly read = new Map<string, string>();
  private sent: SentBody | 'unstorable' | undefined;
  /** Whether it was the method that began to send. */
  private answers = false;

  constructor(private readonly response: Response) {
    this.raw = rawOf(response);
    this.firstStatus = this.raw.statusCode;
    this.rawStandIn = this.watch(this.raw);
    this.standIn = response.raw ? this.watch(response) : this.rawStandIn;
  }

  /** What is stored beside the method's result. */
  fields(): Entry {
    const { status, sent } = this;
    if (sent === 'unstorable') {
      return { refused: 'the route sent a stream, or something else that is no data' };
    }
    // A cookie may be a session, which must reach neither the store nor another client.
    const withoutCookies = <T>(headers: Map<string, T>): Record<string, T> =>
      Object.fromEntries([...headers].filter(([name]) => name !== 'set-cookie'));
    const [set, added] = [withoutCookies(this.set), withoutCookies(this.added)];
    return { response: { status, set, added, sent } };
  }

  /** Someone else has answered, as after a timeout. The method goes on, for the sake of a retry. */
  private get overtaken(): boolean {
    return this.raw.headersSent && !this.answers;
  }

  private watch(real: object): object {
    const standIn: object = new Proxy(real, {
      get: (_, name) => {
        if (name === 'raw' && this.response.raw) return this.rawStandIn;
        if (name === 'statusCode' && this.overtaken) return this.status ?? this.firstStatus;
        const value: unknown = Reflect.get(real, name);
        if (typeof value !== 'function' || name === 'constructor') return value;
        return new Proxy(value, {
          apply: (_function, _this, args: unknown[]) => {
            const result = this.call(real, name, args, standIn);
            return result === real ? standIn : result;
          },
        });
      },
      set: (_, name, value) => {
        if (name !== 'statusCode') return Reflect.set(real, name, value);
        if (!this.sent) this.status = Number(value);
        return this.overtaken || Reflect.set(real, name, value);
      },
    });
    return standIn;
  }

  private call(real: object, name: string | symbol, args: unknown[], standIn: object): unknown {
    const method = Reflect.get(real, name) as (...args: unknown[]) => unknown;
    if (this.sent) return method.apply(real, args);
    if (name === 'getHeader') return this.noteRead(args[0], method.apply(real, args));
    const note = this.noteFor(name, args, real);
    const { overtaken } = this;
    if (!note) {
      // Node's own methods depend on the response's identity. A framework's helpers, such as
      // `redirect`, come down to the calls that are noted, unless one is bound to the real response.
      const result = method.apply(name in ServerResponse.prototype ? real : standIn, args);
      if (this.overtaken && !overtaken) [this.answers, this.sent] = [true, 'unstorable'];
      return result;
    }
    const result = overtaken ? real : method.apply(real, args);
    note();
    const callback = args.at(-1);
    if (!overtaken) this.answers ||= this.raw.headersSent || this.sent !== undefined;
    else if (typeof callback === 'function') process.nextTick(callback);
    return result;
  }

  /** How to note a call, if it is one that changes the answer. */
  private noteFor(name: string | symbol, args: unknown[], real: object): (() => void) | undefined {
    const [first, second = ''] = args;
    // On Express these two are helpers over `setHeader`, but Fastify keeps headers of its own.
    if (real !== this.raw && name === 'header') return () => this.noteSet(first, second);
    if (real !== this.raw && name === 'type') return () => this.noteSet('content-type', first);
    switch (name) {
      case 'setHeaders':
        return () => (first as Headers).forEach((value, header) => this.noteSet(header, value));
      case 'setHeader':
        return () => this.noteSet(first, second);
      case 'appendHeader':
        return () => this.noteAdded(first, textOf(second));
      case 'removeHeader':
        return () => this.noteSet(first, null);
      case 'writeHead':
        return () => this.noteHead(first, args.at(-1));
      case 'flushHeaders':
        return () => {};
      case 'write':
        return () => (this.sent = 'unstorable');
      case 'json':
        return () => (this.sent = jsonOf(first));
      case 'send':
        return () => (this.sent = bodyOf(first));
      case 'end':
        return () => (this.sent = { end: bytesOf(first, second).toString('base64') });
      default:
        return undefined;
    }
  }

  private noteRead(header: unknown, onResponse: unknown): unknown {
    const name = String(header).toLowerCase();
    const own = this.overtaken && this.set.has(name) && !this.added.has(name);
    const value = own ? (this.set.get(name) ?? undefined) : onResponse;
    if (value !== undefined) this.read.set(name, textOf(value));
    return value;
  }

  /** `append`, `links` and `vary` read a list and set a longer one. Only its end is the method's. */
  private noteSet(header: unknown, value: unknown): void {
    const name = String(header).toLowerCase();
    const [seen, text] = [this.read.get(name), textOf(value)];
    this.read.delete(name);
    if (seen !== undefined && `${text},`.startsWith(`${seen},`)) {
      this.noteAdded(name, text.slice(seen.length + 1).trim());
      return;
    }
    this.added.delete(name);
    this.set.set(name, Array.isArray(value) ? value.map(String) : value === null ? null : text);
  }

  private noteAdded(header: unknown, text: string): void {
    const name = String(header).toLowerCase();
    if (text) this.added.set(name, [...(this.added.get(name) ?? []), text]);
  }

  private noteHead(status: unknown, headers: unknown): void {
    this.status = Number(status);
    if (typeof headers !== 'object' || !headers) return;
    // Node takes an object, or names and values in turn.
    const list: unknown[] = Array.isArray(headers) ? headers : Object.entries(headers).flat();
    for (let at = 0; at < list.length; at += 2) this.noteSet(list[at], list[at + 1]);
  }
}

function textOf(value: unknown): string {
  return Array.isArray(value) ? value.join(', ') : String(value);
}

function bytesOf(chunk: unknown, encoding?: unknown): Buffer {
  if (ArrayBuffer.isView(chunk))
    return Buffer.from(chunk.buffer, chunk.byteOffset, chunk.byteLength);
  if (typeof chunk !== 'string') return Buffer.alloc(0);
  const name = String(encoding);
  return Buffer.from(chunk, Buffer.isEncoding(name) ? name : 'utf8');
}

function bodyOf(body: unknown): SentBody | 'unstorable' {
  if (body === undefined || typeof body === 'string') return { text: body };
  if (ArrayBuffer.isView(body)) return { bytes: bytesOf(body).toString('base64') };
  const isStream = ['pipe', 'getReader', 'arrayBuffer'].some((name) => name in Object(body));
  return isStream || body instanceof Error ? 'unstorable' : jsonOf(body);
}

function jsonOf(body: unknown): SentBody | 'unstorable' {
  try {
    return { json: JSON.stringify(body) };
  } catch {
    // A schema or a replacer can send what plain JSON cannot. The run must count all the same.
    return 'unstorable';
  }
}
