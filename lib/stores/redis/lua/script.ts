import { hash } from 'node:crypto';

/** Lua source, and the name by which a server that has seen it runs it again. */
export interface Script {
  readonly source: string;
  readonly sha: string;
}

/**
 * Redis has no modules, so scripts share code by joining the same fragments. Each fragment says which
 * locals it needs from those before it, and which it gives to those after it.
 */
export function script(...parts: string[]): Script {
  const source = parts.join('');
  return { source, sha: hash('sha1', source) };
}
