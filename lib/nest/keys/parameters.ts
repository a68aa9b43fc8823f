import { ROUTE_ARGS_METADATA } from '@nestjs/common/constants.js';
import { RouteParamtypes } from '@nestjs/common/enums/route-paramtypes.enum.js';
import { type AnyNode, type Expression, parseExpressionAt, type Pattern } from 'acorn';
import { LockConfigError } from '../../base/errors.js';
import type { MethodSite } from '../method.js';

/** One property to read on the way from a call's arguments to a value. */
export interface Step {
  readonly key: string;
  /** The default that the method would give it: a constant, or else `COMPUTED`. */
  readonly fallback?: unknown;
}

/** Stands for a default that is not written out. */
export const COMPUTED = Symbol('a computed default');

type Binding = [name: string, steps: Step[]];

const NAMED_BY_ROUTE = [RouteParamtypes.PARAM, RouteParamtypes.QUERY, RouteParamtypes.BODY];

/** The way to the argument that a template calls `name`: a name in the signature, or a position. */
export function locateArgument(name: string, site: MethodSite): Step[] {
  const parameters = parametersOf(site);
  const at = (position: number): Step[] => [stepTo(String(position), parameters?.[position])];
  const declared = Reflect.getMetadata('design:paramtypes', site.target, site.property) as
    unknown[] | undefined;
  const count = Math.max(parameters?.length ?? 0, declared?.length ?? 0);
  const openEnded = !parameters || parameters.at(-1)?.type === 'RestElement';
  if (/^\d+$/.test(name) && (openEnded || Number(name) < count)) return at(Number(name));

  const bindings: Binding[] = [
    ...(parameters ?? []).flatMap((parameter, position) => bindingsOf(parameter, at(position))),
    ...routeNames(site).map(([bound, position]): Binding => [bound, at(position)]),
  ];
  const matches = new Map(
    bindings
      .filter(([bound]) => bound === name)
      .map(([, steps]) => [steps.map(({ key }) => key).join('.'), steps]),
  );
  const [match] = matches.values();
  if (match && matches.size === 1) return match;

  const positions = Array.from({ length: count }, (_, position) => String(position));
  const choices = match ? matches.keys() : [...bindings.map(([bound]) => bound), ...positions];
  const advice = [...new Set(choices)].map((choice) => `#<args.${choice}>`).join(', ');
  throw new LockConfigError(
    `#<args.${name}> ${match ? 'is ambiguous' : 'names no parameter'}. ${advice ? `Use one of ${advice}.` : 'The method has none.'}`,
  );
}

export function hasParameter(name: string, site: MethodSite): boolean {
  const bindings = (parametersOf(site) ?? []).flatMap((parameter) => bindingsOf(parameter, []));
  return [...bindings, ...routeNames(site)].some(([bound]) => bound === name);
}

function bindingsOf(pattern: Pattern, steps: Step[]): Binding[] {
  switch (pattern.type) {
    case 'Identifier':
      return [[pattern.name, steps]];
    case 'AssignmentPattern':
      return bindingsOf(pattern.left, steps);
    case 'ArrayPattern':
      return pattern.elements.flatMap((element, position) =>
        element ? bindingsOf(element, [...steps, stepTo(String(position), element)]) : [],
      );
    case 'ObjectPattern':
      return pattern.properties.flatMap((property) => {
        const key = keyOf(property);
        if (key === undefined || property.type !== 'Property') return [];
        const deeper = [...steps, stepTo(key, property.value)];
        return [[key, deeper], ...bindingsOf(property.value, deeper)];
      });
    default:
      return [];
  }
}

function stepTo(key: string, pattern: Pattern | undefined): Step {
  return {
    key,
    fallback: pattern?.type === 'AssignmentPattern' ? constant(pattern.right) : undefined,
  };
}

/** The value of a default that is written out. Any other could differ from what the method gets. */
function constant(node: Expression): unknown {
  if (node.type === 'Literal') return node.value;
  // Coverage tools put a counter before each default, as in `(counts[0]++, 'eu')`.
  if (node.type === 'SequenceExpression') return constant(node.expressions.at(-1)!);
  if (node.type === 'TemplateLiteral' && !node.expressions[0]) return node.quasis[0]?.value.cooked;
  if (
    node.type === 'UnaryExpression' &&
    node.operator === '-' &&
    node.argument.type === 'Literal'
  ) {
    return -(node.argument.value as number);
  }
  if (node.type !== 'ObjectExpression') return COMPUTED;
  const entries = node.properties.map((property) =>
    property.type === 'Property' ? [keyOf(property), constant(property.value)] : [],
  );
  return entries.every(([key]) => key !== undefined) ? Object.fromEntries(entries) : COMPUTED;
}

function keyOf(node: AnyNode): string | undefined {
  if (!('key' in node && 'computed' in node) || node.computed) return undefined;
  if (node.key.type === 'Literal') return String(node.key.value);
  return node.key.type === 'Identifier' ? node.key.name : undefined;
}

/** The names that `@Param('id')`, `@Query('id')` and `@Body('id')` give to positions. */
function routeNames({ target, property }: MethodSite): [string, number][] {
  const bound = Reflect.getMetadata(ROUTE_ARGS_METADATA, target.constructor, property) as
    Record<string, { index: number; data?: unknown }> | undefined;
  return Object.entries(bound ?? {}).flatMap(([slot, { index, data }]) =>
    typeof data === 'string' && NAMED_BY_ROUTE.some((kind) => slot === `${kind}:${index}`)
      ? [[data, index]]
      : [],
  );
}

const classes = new WeakMap<object, AnyNode | undefined>();

/** Read from the class's source, which has the names even when a decorator replaced the method. */
function parametersOf({ target, property }: MethodSite): Pattern[] | undefined {
  const isStatic = typeof target === 'function';
  const owner = isStatic ? target : target.constructor;
  if (!classes.has(owner)) classes.set(owner, parse(Function.prototype.toString.call(owner)));
  const parsed = classes.get(owner);
  if (parsed?.type !== 'ClassExpression') return undefined;
  return parsed.body.body
    .filter((member) => member.type === 'MethodDefinition')
    .findLast((member) => member.static === isStatic && keyOf(member) === property)?.value.params;
}

function parse(source: string): AnyNode | undefined {
  try {
    return parseExpressionAt(source, 0, {
      ecmaVersion: 'latest',
      allowImportExportEverywhere: true,
      checkPrivateFields: false,
    });
  } catch {
    // Compiled to bytecode, say. Positions and route names still work.
    return undefined;
  }
}
