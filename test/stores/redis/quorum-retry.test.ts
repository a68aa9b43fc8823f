import { setTimeout as sleep } from 'node:timers/promises';
import { expect, it } from 'vitest';
import { QuorumConnection } from '../../../lib/stores/redis/quorum/quorum.connection.js';

/** Three servers whose votes the test answers. */
function openQuorum(ttl: number) {
  const votes: ((state: string) => void)[] = [];
  const members = ['a', 'b', 'c'].map((serverId) => ({
    serverId,
    send: async () => [],
    vote: () =>
      new Promise((resolve) =>
        votes.push((state) => resolve({ statuses: [{ state }], quorumToken: 0 })),
      ),
  }));
  const quorum = new QuorumConnection(members as any, { ttl, recheck() {} } as any);
  const send = () => quorum.send([{ action: 'queue', ticket: { id: 'x_1', key: 'k', limit: 1 } }]);
  const answer = (...states: string[]) => states.forEach((state) => votes.shift()!(state));
  return { send, answer };
}

it('does not count a majority for a ticket that an abandoned vote has given up', async () => {
  const { send, answer } = openQuorum(10_000);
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

it('gives a new token for a grant that its caller never heard of, if it may have lapsed meanwhile', async () => {
  const { send, answer } = openQuorum(200);
  const win = async (delay = 0) => {
    const statuses = send();
    await sleep(delay);
    answer('granted', 'granted', 'granted');
    return (await statuses)[0] as { token?: number };
  };
  const unheard = await win();
  await sleep(100);
  // It leaves in time, but may reach the servers after the ticket's end and another's whole turn.
  await win(110);
  expect((await win()).token).toBeGreaterThan(unheard.token!);
});
