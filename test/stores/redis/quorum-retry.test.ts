import { setTimeout as sleep } from 'node:timers/promises';
import { expect, it } from 'vitest';
import { QuorumConnection } from '../../../lib/stores/redis/quorum/quorum.connection.js';

it('does not count a majority for a ticket that an abandoned vote has given up', async () => {
  const votes: ((state: string) => void)[] = [];
  const members = ['a', 'b', 'c'].map((serverId) => ({
    serverId,
    send: async () => [],
    vote: () =>
      new Promise((resolve) =>
        votes.push((state) => resolve({ statuses: [{ state }], quorumToken: 0 })),
      ),
  }));
  const quorum = new QuorumConnection(members as any, { ttl: 10_000, recheck() {} } as any);
  const send = () => quorum.send([{ action: 'queue', ticket: { id: 'x_1', key: 'k', limit: 1 } }]);
  const answer = (...states: string[]) => states.forEach((state) => votes.shift()!(state));

  const first = send();
  answer('granted', 'waiting', 'waiting');
  await first;
  // By then it is time to break the tie.
  await sleep(30);
  const [abandoned, retry] = [send(), send()];
  answer('granted', 'waiting', 'waiting');
  await abandoned;
  answer('granted', 'granted', 'waiting');
  expect(await retry).toEqual([{ state: 'waiting' }]);
});
