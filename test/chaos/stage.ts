import { FaultyProxy } from '../support/proxy.js';
import { FencedCounters } from './counter.js';
import { clock, type Fault, type Recorder } from './history.js';
import type { Programs } from './programs.js';
import type { Target } from './targets/target.js';
import type { Services, WorkerSettings } from './worker.js';
import { RELEASED, WorkerProcess } from './worker-process.js';

/** A place for one worker after another, with a link of its own to each server. */
export interface Seat {
  readonly links: FaultyProxy[];
  worker: WorkerProcess;
}

/** What a fault did, or nothing if the moment did not allow it. */
export type Outcome = Omit<Fault, 'kind'> | undefined;

/** Everything that faults act on. */
export class Stage {
  readonly seats: Seat[] = [];
  private readonly counters = new FencedCounters();
  private offeredReservation: string | undefined;
  private readonly services: Services = {
    counter: (request) => this.counters.access(request),
    noticeboard: (id) => (this.offeredReservation = id ?? this.offeredReservation),
  };
  private readonly turns = new Map<object, Promise<unknown>>();
  private readonly visitors = new Set<Seat>();
  private hired = 0;

  constructor(
    private readonly deployment: Pick<Target, 'url' | 'nodes' | 'aliases'>,
    private readonly programs: Programs,
    private readonly settings: Omit<WorkerSettings, 'name' | 'url' | 'proxies'>,
    private readonly record: Recorder,
    /** How many milliseconds a worker may take to lock every hot key. */
    private readonly patience: number,
  ) {}

  async open(workers: number): Promise<void> {
    while (this.seats.length < workers) this.seats.push(await this.newSeat());
    await this.everyWorker((worker) => worker.ask('join'));
  }

  /** Puts a new worker in the place of one that has ended. */
  async refill(seat: Seat): Promise<void> {
    seat.worker = this.hire(seat.links);
    await seat.worker.ask('join');
  }

  /** Lends `visit` one more worker, which is loaded and has never seen the store. */
  async withVisitor<T>(visit: (worker: WorkerProcess) => Promise<T>): Promise<T> {
    const seat = await this.newSeat();
    this.visitors.add(seat);
    await seat.worker.ask('loaded');
    const result = await visit(seat.worker);
    await seat.worker.leave();
    this.visitors.delete(seat);
    await vacate(seat);
    return result;
  }

  /** Records a failure unless the worker can lock every hot key. */
  async expectServed(worker: WorkerProcess, when: string): Promise<void> {
    if (await worker.ask('probe', this.patience)) return;
    this.record({ type: 'failure', worker: worker.name, message: `it was not served ${when}` });
  }

  everyWorker<T>(action: (worker: WorkerProcess) => Promise<T>): Promise<T[]> {
    return Promise.all(this.seats.map(({ worker }) => action(worker)));
  }

  /** Runs faults on the same thing one after another, so that none heals another's damage. */
  inTurn<T>(things: readonly object[], action: () => Promise<T>): Promise<T> {
    const earlier = things.map((thing) => this.turns.get(thing) ?? Promise.resolve());
    const result = Promise.allSettled(earlier).then(action);
    for (const thing of things) this.turns.set(thing, result);
    return result;
  }

  async close(): Promise<void> {
    await Promise.all([...this.seats, ...this.visitors].map(vacate));
  }

  private async newSeat(): Promise<Seat> {
    const links = await Promise.all(this.deployment.nodes.map(({ port }) => FaultyProxy.to(port)));
    return { links, worker: this.hire(links) };
  }

  private hire(links: FaultyProxy[]): WorkerProcess {
    const proxies = Object.fromEntries(links.map(({ target, port }) => [target, port]));
    for (const [alias, port] of this.deployment.aliases ?? []) proxies[alias] = proxies[port]!;
    const released = ++this.hired % 3 === 0 ? this.programs.released : undefined;
    const name = `${released ? RELEASED : 'worker'}${this.hired}`;
    const settings = { ...this.settings, name, url: this.deployment.url, proxies };
    const program = released ?? this.programs.current;
    return new WorkerProcess(program, settings, this.services, this.record);
  }
}

async function vacate({ worker, links }: Seat): Promise<void> {
  await worker.kill();
  await Promise.all(links.map((link) => link.stop()));
}

/** Times a fault from its start until it is healed. */
export async function timed(victim: string, fault: () => Promise<unknown>): Promise<Outcome> {
  const from = clock();
  await fault();
  return { victim, from, to: clock() };
}
