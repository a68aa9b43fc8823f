import { LockLostError } from '../../../lib/base/errors.js';
import type { History, Hold } from '../history.js';

/** A lock outlasts a blocked or slow event loop, for up to `maxStall`, if nothing else is wrong. */
export function checkStall(history: History, { call }: Hold): void {
  const { name, process, error } = call;
  if (!(error instanceof LockLostError) || error.reason !== 'expired') return;
  // The thread stops renewing at a `maxHold`, which ends the locks around that one too.
  if (history.calls.some(({ plan }) => plan.options.maxHold)) return;
  const stalls = process.stalls.filter(({ from }) => from < call.settledAt);
  const stalled = stalls.reduce((sum, stall) => sum + stall.to - stall.from, 0);
  if (stalls.some(({ frozen }) => frozen) || stalled * process.rate > history.plan.maxStall) return;
  const disturbed = history.faults.some(
    ({ kind, instance, from }) =>
      from < call.settledAt &&
      (kind === 'wipe' ||
        kind === 'fail-key' ||
        (instance === process.instance && kind !== 'block' && kind !== 'slow')),
  );
  if (!disturbed) history.violate('Stalls', `${name} expired, though its thread could renew it`);
}
