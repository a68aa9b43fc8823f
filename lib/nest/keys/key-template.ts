import { types } from 'node:util';
import { LockConfigError, LockKeyError } from '../../base/errors.js';
import { quote } from '../../base/text.js';
import { logger } from '../lock-events.js';
import type { MethodSite } from '../method.js';
import { COMPUTED, hasParameter, locateArgument, type Step } from './parameters.js';

const PLACEHOLDER = /#<([^<>]*)>/;
const PATH = /^args(?:\.[\p{ID_Continue}$-]+)+$/u;
/** What is left of a mistyped placeholder. As literal text it would put all callers on one key. */
const NEAR_MISS = /#<|[#$]\{|[<{#]\s*args[.[]/;

/** What shows that bytes were read as text. Different ones then give one key, or soon will. */
// oxlint-disable-next-line no-control-regex
const BINARY = /[\0-\x08\ufffd]/;

const VALUE_ADVICE =
  'It must be a string, a finite number, a bigint, a boolean, a date or an id with its own toString().';
const BINARY_ADVICE = `Different ids would share one key. Use a key function that calls toString('hex').`;
const EMPTY_ADVICE = 'All callers that leave it empty would share one key.';

/** Checks a template against its method, and returns the function that fills it in. */
export function compileTemplate(
  template: string,
  site: MethodSite,
  refuseEmpty: boolean,
): (args: unknown[]) => string {
  // Text and placeholders alternate, starting and ending with text.
  const pieces = template.split(PLACEHOLDER);
  const member = pieces.find((piece, at) => at % 2 && /^\s*this\b/.test(piece));
  if (member) {
    throw new LockConfigError(
      `A template reads only arguments, so it cannot have #<${member}>. Use a key function: function (this: ${site.name.split('.')[0]}) { return \`…\${${member.trim()}}\`; }`,
    );
  }
  if (pieces.some((piece, at) => (at % 2 ? !PATH.test(piece.trim()) : isNearMiss(piece, site)))) {
    throw new LockConfigError(
      `The key ${quote(template)} is malformed. Write a placeholder as #<args.id>, #<args.dto.id> or #<args.0>.`,
    );
  }
  const slots = pieces.flatMap((piece, at) => {
    if (at % 2 === 0) return [];
    const [, name, ...deeper] = piece.trim().split('.');
    const steps = [...locateArgument(name!, site), ...deeper.map((key) => ({ key }))];
    return { steps, placeholder: `#<${piece}>`, after: pieces[at + 1]!, warned: false };
  });

  return (args) => {
    let key = pieces[0]!;
    for (const slot of slots) {
      const value = read(args, slot.steps);
      const text = textOf(value, refuseEmpty);
      if (typeof text !== 'string') {
        const message = `${site.title}: ${slot.placeholder} is ${text.is}. ${text.advice ?? VALUE_ADVICE}`;
        // A misspelt property looks like a bad request. Once is enough, or clients could fill the log.
        if (!slot.warned) logger.warn(`${message} If the caller is right, check the template.`);
        slot.warned = true;
        throw new LockKeyError(message);
      }
      key += text + slot.after;
    }
    return key;
  };
}

/** Other libraries write a placeholder as `{id}`. Other text in braces is only text. */
function isNearMiss(text: string, site: MethodSite): boolean {
  const inBraces = [...text.matchAll(/\{(\w+)[\w.]*\}/g)];
  return NEAR_MISS.test(text) || inBraces.some(([, name]) => hasParameter(name!, site));
}

function read(args: unknown[], steps: readonly Step[]): unknown {
  let value: unknown = args;
  for (const { key, fallback } of steps) {
    if (value === COMPUTED) break;
    if (value === undefined || value === null) return undefined;
    value = (value as Record<string, unknown>)[key];
    if (value === undefined) value = fallback;
  }
  return value;
}

/** A value as a part of a key, or else what is wrong with it. */
function textOf(value: unknown, refuseEmpty: boolean): string | { is: string; advice?: string } {
  if (typeof value === 'string')
    return value === '' && refuseEmpty ? { is: 'empty', advice: EMPTY_ADVICE } : value;
  if (Number.isFinite(value) || typeof value === 'bigint' || typeof value === 'boolean')
    return String(value);
  if (value === COMPUTED)
    return { is: 'undefined, and its default is computed rather than written out' };
  if (value === undefined || value === null || typeof value === 'number')
    return { is: String(value) };
  if (typeof value !== 'object') return { is: `a ${typeof value}` };
  if (Array.isArray(value)) return { is: 'an array' };
  if (types.isDate(value))
    return Number.isNaN(value.getTime()) ? { is: 'an invalid date' } : value.toISOString();
  // Judged by the result, since under Jest there is more than one `Object.prototype.toString`.
  const id: { toString?: () => unknown } = value;
  const text = typeof id.toString === 'function' ? id.toString() : undefined;
  if (typeof text !== 'string' || text.startsWith('[object ')) return { is: 'a plain object' };
  return BINARY.test(text)
    ? { is: 'binary data', advice: BINARY_ADVICE }
    : textOf(text, refuseEmpty);
}
