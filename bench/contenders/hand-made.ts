// What users write around a peer to get what this library has built in.
import { addTo, addToAll } from '../harness/counters.js';
import { isContended, isMutex, isOrdinary, type Library, type Result } from '../suite.js';
import { connect } from './redis-peers.js';

/** The peer behind an in-process mutex, so that one caller a process polls for a key. */
export function behindMutex(peer: Library): Library {
  return {
    name: `${peer.name}+mutex`,
    role: 'aided',
    runs: (row) =>
      isContended(row) && isOrdinary(row) && isMutex(row) && row.callers > 1 && !row.wide,
    async open(url, workload, data) {
      // That one caller does best with the settings for one caller.
      const client = await peer.open(url, { ...workload, callers: 1 }, data);
      const last = new Map<string, Promise<unknown>>();
      return {
        lock(key, body) {
          const turn = Promise.resolve(last.get(key)).then(() => client.lock!(key, body));
          last.set(key, turn);
          return turn;
        },
        close: () => client.close(),
      };
    },
  };
}

/** One caller a process takes the peer's lock, and does the work of all who came before its body. */
export function behindBatcher(peer: Library): Library {
  return {
    name: `${peer.name}+batcher`,
    role: 'aided',
    runs: ({ batch, several }) => !!batch && !several,
    async open(url, workload, data) {
      const client = await peer.open(url, { ...workload, callers: 1 }, data);
      const open = new Map<string, { size: number; done: Promise<unknown> }>();
      const start = (key: string, slot: number): { size: number; done: Promise<unknown> } => {
        const body = (): Promise<void> => {
          open.delete(key);
          return addTo(data.counters, slot, batch.size, workload.hold);
        };
        const batch = { size: 0, done: client.lock!(key, body) };
        open.set(key, batch);
        return batch;
      };
      return {
        increment(key, slot) {
          const batch = open.get(key) ?? start(key, slot);
          batch.size++;
          return batch.done;
        },
        close: () => client.close(),
      };
    },
  };
}

/** One batch at a time in each process, under the peer's lock on the keys of all who were waiting. */
export function behindUnion(peer: Library): Library {
  return {
    name: `${peer.name}+batcher`,
    role: 'aided',
    runs: ({ batch, several }) => !!batch && !!several,
    async open(url, workload, data) {
      const client = await peer.open(url, { ...workload, callers: 1 }, data);
      let next = { keys: new Set<string>(), slots: [] as number[] };
      let last: Promise<unknown> = Promise.resolve();
      const run = (): Promise<unknown> => {
        const { keys, slots } = next;
        next = { keys: new Set(), slots: [] };
        return client.lockAll!([...keys], () => addToAll(data.counters, slots));
      };
      return {
        incrementAll(keys, slots) {
          if (next.slots.length === 0) last = last.then(run);
          for (const key of keys) next.keys.add(key);
          next.slots.push(...slots);
          return last;
        },
        close: () => client.close(),
      };
    },
  };
}

/** The usual cache in Redis: get, lock, get again, compute, set. */
export function aroundCache(peer: Library): Library {
  return {
    name: `${peer.name}+cache`,
    // No peer has the feature, so this is the form to compare with.
    role: 'peer',
    runs: ({ once }) => !!once,
    async open(url, workload, data) {
      const client = await peer.open(url, workload, data);
      const redis = await connect(data.url, workload);
      return {
        async once(key, body) {
          const name = `cache:${key}`;
          let text = await redis.get(name);
          if (text === null) {
            await client.lock!(key, async () => {
              text = await redis.get(name);
              if (text !== null) return;
              text = JSON.stringify(await body());
              await redis.set(name, text, 'EX', 3600);
            });
          }
          return JSON.parse(text!) as Result;
        },
        close: () => Promise.all([client.close(), redis.quit()]),
      };
    },
  };
}
