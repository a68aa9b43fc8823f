import { setTimeout as sleep } from 'node:timers/promises';
import type { ServerProcess } from '../servers/server-process.js';
import type { FaultyProxy } from '../support/proxy.js';
import { TTL } from './keys.js';
import type { Random } from './random.js';
import { type Outcome, type Seat, type Stage, timed } from './stage.js';

/** Faults by kind. Each one heals what it broke before it resolves. */
export type Faults = Record<string, (stage: Stage, random: Random) => Promise<Outcome>>;

/** Lasts from well within a lease to well beyond it. */
export function aWhile(random: Random): Promise<void> {
  return sleep(TTL * random.between(0.3, 2));
}

/** Long enough for the other servers to replace one, so that the stall shows how long that takes. */
export function aFailover(random: Random): Promise<void> {
  return sleep(TTL * random.between(3, 4));
}

/** The faults of workers and their links, which every topology has. */
export const CLIENT_FAULTS: Faults = {
  'worker-kill': replacing((seat) => seat.worker.kill()),
  'worker-shutdown': replacing((seat) => seat.worker.leave()),
  'worker-freeze': (stage, random) => {
    const seat = random.pick(stage.seats);
    return stage.inTurn([seat], () => frozen(seat.worker.name, seat.worker, () => aWhile(random)));
  },
  // Only its event loop is blocked, in one piece or in turns of 100 ms to 3 s, so its thread goes on.
  'worker-stall': (stage, random) => {
    const seat = random.pick(stage.seats);
    return stage.inTurn([seat], async () => {
      let lostLock;
      const outcome = await timed(seat.worker.name, async () => {
        const duration = TTL * random.between(1, 3);
        const turn = random.chance(0.5) ? duration : 100 * 30 ** random.between(0, 1);
        lostLock = await seat.worker.stall(duration, turn);
      });
      return { ...outcome!, lostLock };
    });
  },
  // Its servers are far away, or its event loop is busy. It has to get its turn all the same.
  'worker-slow': (stage, random) => {
    const seat = random.pick(stage.seats);
    const [distance, slice] = random.pick([
      [20, 0],
      [0, 40],
      [10, 20],
    ] as const);
    return stage.inTurn([seat, ...seat.links], () =>
      timed(seat.worker.name, async () => {
        for (const link of seat.links) link.delay = distance / 2;
        await seat.worker.ask('slowDown', slice);
        await aWhile(random);
        await stage.expectServed(seat.worker, 'while it was slow');
        await seat.worker.ask('slowDown', 0);
        for (const link of seat.links) link.heal();
      }),
    );
  },
  'link-silence': onLinks((link) => link.silence()),
  // The longer delays deliver requests that the worker has given up on.
  'link-delay': onLinks((link, random) => (link.delay = TTL * random.pick([0.02, 0.1, 0.2, 0.6]))),
  'link-drop-replies': onLinks((link, random) => {
    const dice = random.fork();
    link.filter = (_, direction) => direction === 'request' || dice.chance(0.85);
  }),
  'link-cut': onLinks(
    (link) => link.cut(),
    async () => {},
  ),
};

/**
 * Each fault again as `KIND+newcomer`: a worker that has never seen the store starts in the middle
 * of it. Half the time the others are cut off for a lease, so that they still hold their locks and
 * cannot be the first to notice what the store has lost.
 */
export function withNewcomers(faults: Faults): Faults {
  const joined = Object.entries(faults).map(([kind, fault]): [string, Faults[string]] => [
    `${kind}+newcomer`,
    (stage, random) =>
      stage.withVisitor(async (newcomer) => {
        const cutOff = random.chance(0.5) ? stage.seats.flatMap(({ links }) => links) : [];
        const arrival = TTL * random.between(0, 0.3);
        const { running } = await stage.inTurn(cutOff, async () => {
          for (const link of cutOff) link.silence();
          const joining = sleep(arrival).then(() => newcomer.ask('join'));
          const running = Promise.all([fault(stage, random), joining]);
          running.catch(() => {});
          await sleep(TTL);
          for (const link of cutOff) link.heal();
          return { running };
        });
        const [outcome] = await running;
        await stage.expectServed(newcomer, `after it had started during ${kind}`);
        return outcome;
      }),
  ]);
  return Object.fromEntries(joined);
}

/** A fault of the one server that `choose` finds, if it finds one. */
export function onServer(
  choose: (random: Random) => ServerProcess | undefined | Promise<ServerProcess | undefined>,
  fault: (server: ServerProcess, random: Random, stage: Stage) => Promise<Outcome>,
): Faults[string] {
  return async (stage, random) => {
    const server = await choose(random);
    return server && stage.inTurn([server], () => fault(server, random, stage));
  };
}

export function freezing(pause: (random: Random) => Promise<void>) {
  return (server: ServerProcess, random: Random) => {
    return frozen(`:${server.port}`, server, () => pause(random));
  };
}

/** Stops a server with `signal`, and starts it again on its files. */
export function killing(pause: (random: Random) => Promise<void>, signal?: NodeJS.Signals) {
  return (server: ServerProcess, random: Random) =>
    timed(`:${server.port}`, async () => {
      await server.kill(signal);
      await pause(random);
      await server.start();
    });
}

function frozen(
  name: string,
  victim: { freeze(): void; thaw(): void },
  pause: () => Promise<void>,
) {
  return timed(name, async () => {
    victim.freeze();
    await pause();
    victim.thaw();
  });
}

function replacing(end: (seat: Seat) => Promise<void>): Faults[string] {
  return (stage, random) => {
    const seat = random.pick(stage.seats);
    return stage.inTurn([seat], () =>
      timed(seat.worker.name, () => end(seat).then(() => stage.refill(seat))),
    );
  };
}

/** Hits all of one worker's links, or only some, so that it sees other servers than the rest do. */
function onLinks(harm: (link: FaultyProxy, random: Random) => unknown, pause = aWhile) {
  return (stage: Stage, random: Random) => {
    const seat = random.pick(stage.seats);
    const some = seat.links.filter(() => random.chance(0.5));
    const links = some.length > 0 && random.chance(0.5) ? some : seat.links;
    const victim = `${seat.worker.name} to ${links.map(({ target }) => `:${target}`).join(' ')}`;
    return stage.inTurn(links, () =>
      timed(victim, async () => {
        for (const link of links) harm(link, random);
        await pause(random);
        for (const link of links) link.heal();
      }),
    );
  };
}
