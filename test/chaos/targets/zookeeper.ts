import { promisify } from 'node:util';
import zookeeper from 'node-zookeeper-client';
import { within } from '../../../lib/base/time.js';
import type { ServerProcess } from '../../servers/server-process.js';
import { modeOf, startZooKeeper, startZooKeeperEnsemble } from '../../servers/zookeeper.js';
import { FaultyProxy } from '../../support/proxy.js';
import { aFailover, aWhile, freezing, killing, onServer } from '../faults.js';
import type { Random } from '../random.js';
import { timed } from '../stage.js';
import type { Target } from './target.js';

export async function standalone(): Promise<Target> {
  const deployment = await startZooKeeper();
  const [server] = deployment.nodes;
  const faults = {
    'server-kill': onServer(() => server, killing(aWhile)),
    'server-restart': onServer(
      () => server,
      killing(async () => {}, 'SIGTERM'),
    ),
    'server-freeze': onServer(() => server, freezing(aWhile)),
  };
  return {
    ...deployment,
    faults,
    durableThrough: Object.keys(faults),
    leftovers: () => nodesOn(server),
  };
}

export async function ensemble(): Promise<Target> {
  const peerLinks: { ends: number[]; link: FaultyProxy }[] = [];
  const deployment = await startZooKeeperEnsemble({
    async route(from, to, port) {
      const link = await FaultyProxy.to(port);
      peerLinks.push({ ends: [from, to], link });
      return link.port;
    },
  });
  const { nodes } = deployment;

  const inMode = (mode: string) => async (random: Random) => {
    const modes = await Promise.all(nodes.map(modeOf));
    return random.pick(nodes.filter((_, index) => modes[index] === mode));
  };
  /** Cuts a server off from its peers, while its clients still reach it. */
  const isolating = (server: ServerProcess, random: Random) =>
    timed(`:${server.port}`, async () => {
      const own = peerLinks.filter(({ ends }) => ends.includes(nodes.indexOf(server)));
      for (const { link } of own) link.silence();
      await aFailover(random);
      for (const { link } of own) link.heal();
      for (const { link } of own) link.cut();
    });

  const faults = {
    'leader-kill': onServer(inMode('leader'), killing(aWhile)),
    'leader-freeze': onServer(inMode('leader'), freezing(aFailover)),
    'leader-isolate': onServer(inMode('leader'), isolating),
    'follower-kill': onServer(inMode('follower'), killing(aWhile)),
    'follower-freeze': onServer(inMode('follower'), freezing(aWhile)),
    'follower-isolate': onServer(inMode('follower'), isolating),
  };
  return {
    ...deployment,
    faults,
    durableThrough: Object.keys(faults),
    leftovers: async () => (await Promise.all(nodes.map(nodesOn))).flat(),
    async stop() {
      await deployment.stop();
      await Promise.all(peerLinks.map(({ link }) => link.stop()));
    },
  };
}

/** The nodes without children that one server has in the namespace, but for those that stay. */
async function nodesOn({ port }: ServerProcess): Promise<string[]> {
  const client = zookeeper.createClient(`127.0.0.1:${port}`);
  const children = promisify<string, string[]>(client.getChildren.bind(client) as never);
  const leaves = async (path: string): Promise<string[]> => {
    const names = await children(path).catch((error: zookeeper.Exception) => {
      if (error.code !== zookeeper.Exception.NO_NODE) throw error;
    });
    if (!names) return [];
    const below = await Promise.all(names.map((name) => leaves(`${path}/${name}`)));
    if (below.length > 0) return below.flat();
    return /^\/lock(\/~clock|\/~sessions.*)?$/.test(path) ? [] : [`:${port} ${path}`];
  };
  client.connect();
  return within(5000, leaves('/lock')).finally(() => client.close());
}
