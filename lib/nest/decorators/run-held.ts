import type { Observable } from 'rxjs';
import { promised } from '../../base/promises.js';
import { type Exits, type Hold, runUnder } from '../../core/acquire/hold.js';
import { seekingLender } from '../../core/reentry/streams.js';
import type { MethodCall } from './method-call.js';
import { isStream, Relay } from './streams.js';

/** Runs the method once it has its hold. Like `withLock`, except that an Observable keeps the hold. */
export function runHeld(call: MethodCall, taking: Promise<Hold>): Promise<unknown> {
  return runUnder(taking, () => call.invoke(), new CallExits(call));
}

class CallExits implements Exits<Hold> {
  constructor(private readonly call: MethodCall) {}

  get method(): object | undefined {
    return this.call.decorated.wrapped;
  }

  ifRefused(error: unknown): unknown {
    return this.call.ifRefused(error);
  }

  takeOver(result: unknown, hold: Hold): Observable<unknown> | undefined {
    if (!isStream(result)) return undefined;
    const { decorated, runtime, instance, args, settings } = this.call;
    const relay = new Relay((signal) =>
      promised(() => decorated.start(runtime, instance, args, signal)),
    );
    void this.holdThrough(result, hold, relay);
    return seekingLender(relay.stream, settings);
  }

  private async holdThrough(source: Observable<unknown>, hold: Hold, relay: Relay): Promise<void> {
    const { locker } = this.call.runtime;
    try {
      const completed = await hold.run(() => relay.follow(source, hold));
      if (completed) await hold.end();
      // A promise inside a stream that was cut short runs on unseen, so it gets the whole lease.
      else locker.clock.setTimeout(() => void hold.end(), locker.ttl).unref();
      relay.end(hold.loss ? { kind: 'E', error: hold.loss } : { kind: 'C' });
    } catch (error) {
      await hold.end();
      relay.end({ kind: 'E', error });
    }
  }
}
