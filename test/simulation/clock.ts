import { AsyncResource } from 'node:async_hooks';
import type { Clock, Timer } from '../../lib/base/clock.js';
import { Random } from '../chaos/random.js';
import { type EventLoop, Timeline } from './timeline.js';

/** What a turn of the event loop takes, so that time passes for code that never sleeps. */
const TURN = 0.02;
/** The wall clock's time when the timeline begins. */
export const START = Date.UTC(2030, 0, 1);

export interface ClockOptions {
  /** Clocks on one timeline are processes that run side by side. */
  readonly timeline?: Timeline;
  readonly seed?: string | number;
  /** How fast it runs, where true time is 1. */
  readonly rate?: number;
  /** How many milliseconds its wall clock is ahead. */
  readonly skew?: number;
  /** Hears of a task that throws. By default that is an uncaught exception. */
  readonly onError?: (error: unknown) => void;
}

/**
 * One process's event loop in simulated time. Like Node's, a turn runs timers, then input, then
 * immediates, with ticks and microtasks after each, and a task keeps its async context.
 * Time passes by itself whenever every promise is waiting, so await nothing real while it runs.
 */
export class SimulatedClock implements Clock, EventLoop {
  readonly timeline: Timeline;
  private readonly chance: Random;
  private readonly rate: number;
  private readonly timers = new Agenda();
  private readonly input = new Agenda();
  private immediates: Task[] = [];
  private ticks: Task[] = [];
  private busyUntil = 0;
  private killed = false;
  /** The code that is blocking the loop, and goes on when it is due. */
  private blocking: Task | undefined;

  constructor(private readonly options: ClockOptions = {}) {
    this.timeline = options.timeline ?? new Timeline();
    this.chance = new Random(options.seed ?? 0);
    this.rate = options.rate ?? 1;
    this.timeline.add(this);
  }

  /** The true time for the running code. After `block` that is ahead of the other processes. */
  get time(): number {
    return Math.max(this.timeline.time, this.busyUntil);
  }

  /** How many timers are set, with those that were unreferenced or without. */
  countTimers(which: 'all' | 'referenced'): number {
    return this.timers.pending().filter((task) => which === 'all' || task.referenced).length;
  }

  now(): number {
    return this.time * this.rate;
  }

  date(): number {
    return Math.floor(START + (this.options.skew ?? 0) + this.now());
  }

  random(): number {
    return this.chance.between(0, 1);
  }

  /** Node counts whole milliseconds, so a timer may fire a fraction of one early. */
  setTimeout(work: () => void, delay: number): Timer {
    const due =
      Math.floor(this.now() + 1e-6) + (delay >= 1 && delay < 2 ** 31 ? Math.floor(delay) : 1);
    return this.timers.add(this.task(work, due / this.rate));
  }

  clearTimeout(timer: Timer | undefined): void {
    if (timer) (timer as Task).cancelled = true;
  }

  setImmediate(work: () => void): void {
    this.immediates.push(this.task(work));
  }

  nextTick(work: () => void): void {
    this.ticks.push(this.task(work));
  }

  sleep(delay: number): Promise<void> {
    return new Promise((resolve) => this.setTimeout(resolve, delay));
  }

  /** Resolves in the next immediate. */
  turnOver(): Promise<void> {
    return new Promise((resolve) => this.setImmediate(resolve));
  }

  /** Data arrives on a socket at the true time `at`. */
  receive(at: number, work: () => void): void {
    this.input.add(this.task(work, at));
  }

  /** Blocks the event loop: the time passes at once, and no task of this process runs in it. */
  block(duration: number): void {
    this.busyUntil = this.time + duration;
  }

  /** Like `block`, but the other loops run meanwhile, as a thread of this process has to. */
  blockWhileOthersRun(duration: number): Promise<void> {
    return new Promise((resolve) => {
      const earlier = this.blocking;
      const resume = () => (earlier?.work(), resolve());
      this.blocking = this.task(resume, Math.max(this.time + duration, earlier?.at ?? 0));
    });
  }

  /** No task of this process runs again. */
  kill(): void {
    this.killed = true;
  }

  get dueAt(): number {
    if (this.killed) return Infinity;
    if (this.blocking) return Math.max(this.time, this.blocking.at);
    const ready = this.immediates.length + this.ticks.length > 0;
    return ready ? this.time : Math.max(this.time, Math.min(this.timers.next, this.input.next));
  }

  *turn(): Generator<void> {
    const { blocking } = this;
    this.blocking = undefined;
    if (blocking) yield blocking.runInAsyncScope(blocking.work);
    for (const tasks = this.runTasks(); !this.blocking && !tasks.next().done;) yield;
  }

  private *runTasks(): Generator<void> {
    const { timers, input } = this;
    while (this.ticks.length > 0) yield this.run(undefined);
    for (const agenda of [timers, input]) {
      for (const until = this.time; agenda.next <= until;) {
        yield this.run(agenda.take());
        while (this.ticks.length > 0) yield this.run(undefined);
      }
    }
    for (let left = this.immediates.length; left > 0; left--) {
      yield this.run(this.immediates.shift());
      while (this.ticks.length > 0) yield this.run(undefined);
    }
    this.block(TURN);
  }

  private task(work: () => void, at = 0): Task {
    this.timeline.wake();
    return new Task(work, at);
  }

  /** Runs a task, and the ticks that are then queued. */
  private run(first: Task | undefined): void {
    for (let task = first ?? this.ticks.shift(); task; task = this.ticks.shift()) {
      try {
        if (!this.killed) task.runInAsyncScope(task.work);
      } catch (error) {
        if (!this.options.onError) throw error;
        this.options.onError(error);
      }
    }
  }
}

class Task extends AsyncResource implements Timer {
  cancelled = false;
  referenced = true;

  constructor(
    readonly work: () => void,
    readonly at: number,
  ) {
    super('SimulatedTask', { requireManualDestroy: true });
  }

  unref(): this {
    this.referenced = false;
    return this;
  }
}

/** Tasks by their time and, where that is equal, in the order they were added. */
class Agenda {
  /** The earliest is last. */
  private readonly tasks: Task[] = [];

  get next(): number {
    while (this.tasks.at(-1)?.cancelled) this.tasks.pop();
    return this.tasks.at(-1)?.at ?? Infinity;
  }

  add(task: Task): Task {
    this.tasks.splice(this.tasks.findLastIndex(({ at }) => at > task.at) + 1, 0, task);
    return task;
  }

  take(): Task | undefined {
    return this.tasks.pop();
  }

  pending(): Task[] {
    return this.tasks.filter(({ cancelled }) => !cancelled);
  }
}
