import type { History, Process, Span } from '../history.js';
import { LONGEST_DELAY } from '../network.js';

/** The longest pause between two tries of a request. */
const BACKOFF = 500;

/** When the process could not count on the store, each with the time that it takes to recover. */
export function outagesOf({ faults, plan }: History, process: Process): Span[] {
  const recovery = (Math.max(500, plan.ttl / 3) + BACKOFF) * 1.1 + LONGEST_DELAY;
  const cuts = faults.filter(
    ({ kind, instance }) =>
      kind === 'fail-key' ||
      (instance === process.instance && ['flaky', 'silence', 'refuse'].includes(kind)),
  );
  return [...cuts, ...process.stalls]
    .map(({ from, to }) => ({ from, to: to + recovery }))
    .sort((a, b) => a.from - b.from);
}

/** By when a few requests that the process began at `time`, and repeats if need be, are through. */
export function throughBy(history: History, process: Process, time: number): number {
  const needed = 12 * history.plan.latency + 1;
  for (const { from, to } of outagesOf(history, process)) {
    if (from <= time + needed) time = Math.max(time, to);
  }
  return time + needed;
}

/** From when the process need not finish what it does in the background. */
export function goneAt({ plan }: History, { crashedAt, closingAt }: Process): number {
  return Math.min(crashedAt, closingAt + plan.shutdownTimeout * 0.9);
}

/** Whether the store lost its records in that time. */
export function lostData({ faults }: History, span: Span): boolean {
  return faults.some(
    ({ kind, from }) =>
      (kind === 'wipe' || kind === 'evict') && span.from <= from && from <= span.to,
  );
}
