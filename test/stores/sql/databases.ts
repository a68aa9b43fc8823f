import { afterAll, beforeAll } from 'vitest';
import type { Deployment } from '../../servers/server-process.js';

/** A server for all the tests of a file or group. */
export function useServer(start: () => Promise<Deployment>): Deployment {
  const server = {} as Deployment;
  beforeAll(async () => void Object.assign(server, await start()));
  afterAll(() => server.stop?.());
  return server;
}
