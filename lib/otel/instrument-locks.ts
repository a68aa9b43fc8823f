import {
  type Attributes,
  context,
  createContextKey,
  type MeterProvider,
  metrics,
  type Span,
  SpanStatusCode,
  trace,
  type TracerProvider,
} from '@opentelemetry/api';
import type { Subscription } from 'rxjs';
import { suppressTracingWith } from '../base/untraced.js';
import type { LockCallEvent } from '../core/events.js';
import type { LockService } from '../nest/lock.service.js';

/** Where spans and metrics go. Each defaults to the provider that is registered globally. */
export interface LockTelemetryOptions {
  /** Receives the spans. */
  tracerProvider?: TracerProvider | undefined;
  /** Receives the metrics. */
  meterProvider?: MeterProvider | undefined;
}

const SCOPE = 'nestjs-distributed-lock';

/** Keys with one name are equal, so this is the SDK's own, and needs no dependency on the SDK. */
const SUPPRESS_TRACING = createContextKey('OpenTelemetry SDK Context Key SUPPRESS_TRACING');

const SECONDS = {
  unit: 's',
  // The default buckets are meant for milliseconds.
  advice: {
    explicitBucketBoundaries: [
      0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60,
    ],
  },
};

/**
 * Reports an application's locks as OpenTelemetry spans and metrics, until it shuts down or the
 * subscription is ended. They carry the key template or `label`, and never a key. From then
 * on, a SQL store's own queries start no traces.
 *
 * @example
 * instrumentLocks(app.get(LockService));
 */
export function instrumentLocks(
  locks: Pick<LockService, 'events$'>,
  options: LockTelemetryOptions = {},
): Subscription {
  suppressTracingWith((work) =>
    context.with(context.active().setValue(SUPPRESS_TRACING, true), work),
  );
  const tracer = (options.tracerProvider ?? trace).getTracer(SCOPE);
  const meter = (options.meterProvider ?? metrics).getMeter(SCOPE);
  const waits = meter.createHistogram('lock.wait.duration', {
    description: 'Time from asking for a lock to getting it or finding it busy',
    ...SECONDS,
  });
  const holds = meter.createHistogram('lock.hold.duration', {
    description: 'Time from getting a lock to releasing it',
    ...SECONDS,
  });
  const held = meter.createUpDownCounter('lock.held', { description: 'Locks held now' });
  const losses = meter.createCounter('lock.lost', { description: 'Locks lost while held' });
  const outages = meter.createCounter('lock.store.outages', {
    description: 'Times that the lock store became unavailable',
  });
  /** The events of one call share their `keys` array. */
  const open = new Map<readonly string[], { span: Span; attributes: Attributes }>();
  const finish = (keys: readonly string[]): void => {
    // A lock that was taken before the subscription began was never counted.
    const hold = open.get(keys);
    if (!hold) return;
    open.delete(keys);
    hold.span.end();
    held.add(-1, hold.attributes);
  };

  const subscription = locks.events$.subscribe((event) => {
    if (event.type === 'store-down') return outages.add(1);
    if (event.type === 'store-up') return;
    const attributes = attributesOf(event);

    if (event.type === 'lost') {
      const reason = { 'lock.loss_reason': event.reason };
      losses.add(1, { ...attributes, ...reason });
      open.get(event.keys)?.span.setAttributes(reason).setStatus({ code: SpanStatusCode.ERROR });
    } else if (event.type === 'released') {
      holds.record(event.holdTime / 1000, attributes);
      finish(event.keys);
    } else {
      const outcome = { ...attributes, 'lock.outcome': event.type };
      const end = Date.now();
      waits.record(event.waitTime / 1000, outcome);
      tracer
        .startSpan('lock.wait', { attributes: outcome, startTime: end - event.waitTime })
        .end(end);
      if (event.type === 'busy') return;
      held.add(1, attributes);
      open.set(event.keys, { span: tracer.startSpan('lock.hold', { attributes }), attributes });
    }
  });
  subscription.add(() => {
    for (const keys of open.keys()) finish(keys);
  });
  return subscription;
}

function attributesOf({ label, mode }: LockCallEvent): Attributes {
  return { 'lock.label': label ?? 'unlabelled', 'lock.mode': mode };
}
