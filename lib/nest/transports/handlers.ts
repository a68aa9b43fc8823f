import { MetadataScanner } from '@nestjs/core';
import type { Method } from '../method.js';

/** A method of a controller or provider, which Nest may call for a request or a message. */
export interface Handler {
  readonly prototype: object;
  readonly name: string;
  readonly method: Method;
}

export function handlersOf(prototype: object): Handler[] {
  return new MetadataScanner()
    .getAllMethodNames(prototype)
    .map((name) => ({ prototype, name, method: Reflect.get(prototype, name) as Method }));
}
