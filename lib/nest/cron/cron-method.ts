import * as v from 'valibot';
import { LockConfigError } from '../../base/errors.js';
import type { MethodSite } from '../method.js';

/** The option that names a `@Cron` method's job. */
export interface CronNameOptions {
  /**
   * Stands for the job in its keys. Default: `Class.method`. For a class that is provided several
   * times, give a function that gets the provider.
   */
  name?: string | ((provider: never) => string) | undefined;
}

const isName = (name: unknown): name is string =>
  typeof name === 'string' && name.trim() !== '' && name.length <= 200;

export const cronNameOptions = {
  name: v.optional(
    v.custom<CronNameOptions['name']>(
      (name) => isName(name) || typeof name === 'function',
      '1 to 200 characters, or a function that returns them',
    ),
  ),
};

const DECLARED = Symbol('methods that run once for each tick');

export interface CronOptions {
  readonly cronTime: unknown;
  readonly name?: string;
  readonly timeZone?: string;
  readonly utcOffset?: number;
}

/** What `@Cron` was given. Read it late, since a `@Cron` above our decorator is applied after it. */
export function cronOptionsOf(owner: object, property: string | symbol): CronOptions | undefined {
  const method = Reflect.get(owner, property) as object | undefined;
  return method && (Reflect.getMetadata('SCHEDULE_CRON_OPTIONS', method) as CronOptions);
}

/** A method that runs once for each tick if it has a `@Cron`. Each provider of it is one job. */
export class CronMethod {
  private constructor(
    readonly site: MethodSite,
    private readonly name: CronNameOptions['name'],
    private readonly prefix: string,
  ) {}

  static declare(site: MethodSite, options: object, prefix = ''): CronMethod {
    const name = typeof options === 'function' ? undefined : (options as CronNameOptions).name;
    const method = new CronMethod(site, name, prefix);
    Reflect.defineMetadata(DECLARED, [...CronMethod.of(site.target), method], site.target);
    return method;
  }

  /** Those of an object's class, and of the classes that it extends. */
  static of(owner: object): CronMethod[] {
    return (Reflect.getMetadata(DECLARED, owner) as CronMethod[] | undefined) ?? [];
  }

  /** Subclasses that inherit the method each have a job of their own. */
  nameOf(provider: object): string {
    const { name, prefix, site } = this;
    if (name === undefined) return `${prefix}${provider.constructor.name}.${String(site.property)}`;
    const text: unknown = typeof name === 'string' ? name : name.call(provider, provider as never);
    if (isName(text)) return prefix + text;
    throw new LockConfigError(
      `${site.title}: the "name" function must return 1 to 200 characters.`,
    );
  }
}
