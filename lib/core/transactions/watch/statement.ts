/** What a statement means for a transaction. Where that begins and ends, the server itself says. */
export type Statement =
  | { readonly kind: 'begin' | 'commit' | 'select' | 'other' }
  | { readonly kind: 'savepoint' | 'release' | 'rollback to'; readonly name: string }
  | { readonly kind: 'isolation'; readonly snapshots: boolean; readonly lasting: boolean };

/** No statement that matters here is longer, whatever comment a tracer puts before it. */
const LONGEST_START = 1000;

const VERB =
  /^(?:\s|\/\*(?:[^*]|\*(?!\/))*\*\/|--.*\n)*(begin|start|commit|end|savepoint|release|rollback|select|set)\b/i;
const SAVEPOINT = /^(?:\s+(?:work|transaction)\b)?(\s+to\b)?(?:\s+savepoint\b)?\s*["`]?([^"`;]*)/i;
const ISOLATION = /isolation\W+(?:level\s+)?(read|repeatable|serializable)/i;

const OTHER: Statement = { kind: 'other' };

export function classify(text: string): Statement {
  const start = text.slice(0, LONGEST_START);
  const [matched, word] = VERB.exec(start) ?? [];
  const verb = word?.toLowerCase();
  if (verb === undefined) return OTHER;
  if (verb === 'select') return { kind: 'select' };
  if (verb === 'begin' || verb === 'start') return { kind: 'begin' };
  if (verb === 'commit' || verb === 'end') return { kind: 'commit' };
  if (verb === 'set') {
    const level = ISOLATION.exec(start)?.[1]?.toLowerCase();
    const lasting = /session|_isolation/i.test(start);
    return level ? { kind: 'isolation', snapshots: level === 'repeatable', lasting } : OTHER;
  }
  const [, to, written] = SAVEPOINT.exec(start.slice(matched!.length))!;
  const name = written!.trim().toLowerCase();
  if (verb === 'rollback') return to ? { kind: 'rollback to', name } : OTHER;
  return { kind: verb as 'savepoint' | 'release', name };
}

/** Whether a `SELECT` reads the latest rows, whatever its transaction has seen before. */
export function locksRows(text: string): boolean {
  return /\b(?:for\s+(?:update|share)|lock\s+in\s+share\s+mode)\b/i.test(text);
}
