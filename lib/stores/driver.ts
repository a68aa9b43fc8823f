import { LockConfigError } from '../base/errors.js';
import { messageOf } from '../base/text.js';

// Drivers are optional peer dependencies. esbuild and webpack let a package be missing only where
// they see its `await import()` directly inside a `try`, so these cannot share a helper.

export async function loadIoredis(): Promise<Omit<typeof import('ioredis'), 'default'>> {
  try {
    return await import('ioredis');
  } catch (error) {
    throw missingDriver('ioredis', error);
  }
}

export async function loadMysql2(): Promise<typeof import('mysql2')> {
  try {
    return (await import('mysql2')).default;
  } catch (error) {
    throw missingDriver('mysql2', error);
  }
}

export async function loadPg(): Promise<Omit<typeof import('pg'), 'default'>> {
  try {
    return (await import('pg')).default;
  } catch (error) {
    throw missingDriver('pg', error);
  }
}

/** The error that says how to install a driver which did not load. */
export function missingDriver(name: string, cause: unknown): LockConfigError {
  return new LockConfigError(
    `This lock store needs a driver that did not load. Run: npm install ${name}\n${messageOf(cause)}`,
    cause,
  );
}

/** The other popular Redis client is what many users have at hand, so it gets its own message. */
export function refuseNodeRedis(client: unknown): void {
  if (!('isOpen' in Object(client) && 'sendCommand' in Object(client))) return;
  throw new LockConfigError(
    `This is a node-redis client, and the lock store opens its own connections with ioredis. Run "npm install ioredis", and give the store the URL that you gave createClient, as in store: 'redis://127.0.0.1:6379'. Your application can go on using node-redis.`,
  );
}
