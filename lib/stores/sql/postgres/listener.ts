import { systemClock } from '../../../base/clock.js';
import { sleep, within } from '../../../base/time.js';
import type { StoreContext } from '../../../core/store/contract.js';
import type { PostgresClient } from './client.js';

const RECONNECT_PAUSE = 1000;

/** Channel names end at 63 bytes. The random part of an owner comes last. */
export function channelOf(owner: string): string {
  return `lock_${owner.slice(-58)}`;
}

/** Passes on this instance's notifications, until the function that it returns is called. */
export function listen(
  createClient: (onEnd: () => void) => PostgresClient,
  { owner, timeout }: StoreContext,
  onHint: (ticketId: string) => void,
  onListening: (listening: boolean) => void,
): () => void {
  const stopped = new AbortController();
  let connection: AbortController | undefined;

  /** Resolves if the connection cannot listen, and rejects when it ends. */
  async function listenOnce(ended: AbortController): Promise<void> {
    const client = createClient(() => ended.abort());
    const bound = (step: Promise<unknown>): Promise<unknown> =>
      within(timeout, step, systemClock, ended.signal);
    try {
      await bound(client.connect());
      // Behind a pooler, LISTEN would succeed and then deliver to whoever has the session next.
      if (!client.direct) return;
      await bound(client.listen(channelOf(owner), onHint));
      onListening(true);
      for (;;) {
        await sleep(systemClock, timeout, ended.signal);
        // A silent link looks like a quiet one.
        await bound(client.run('SELECT 1'));
      }
    } finally {
      client.close();
    }
  }

  async function keepListening(): Promise<void> {
    while (!stopped.signal.aborted) {
      try {
        return await listenOnce((connection = new AbortController()));
      } catch {
        onListening(false);
        await sleep(systemClock, RECONNECT_PAUSE, stopped.signal);
      }
    }
  }

  void keepListening();
  return () => {
    stopped.abort();
    connection?.abort();
  };
}
