import { afterAll, beforeAll, describe } from 'vitest';
import { ZooKeeperStore } from '../../../lib/stores/zookeeper/index.js';
import type { Deployment } from '../../servers/server-process.js';
import { startZooKeeper } from '../../servers/zookeeper.js';
import { storeSuite } from '../../support/store-suite.js';

describe('ZooKeeperStore', () => {
  let server: Deployment;
  beforeAll(async () => void (server = await startZooKeeper()));
  afterAll(() => server.stop());

  storeSuite(() => new ZooKeeperStore({ url: server.url }));
});
