import type { ApplicationConfig, DiscoveryService } from '@nestjs/core';
import { anyNeedsRequest, declarationsOf } from './decorators/declarations.js';
import type { Host } from './find-clients.js';
import type { LockRuntime } from './lock-runtime.js';
import { handlersOf } from './method.js';
import { bindInterceptor, LockInterceptor } from './transports/lock.interceptor.js';
import { documentConflict } from './transports/swagger.js';

export function hostOf(discovery: DiscoveryService): Host {
  const classes = [...discovery.getControllers(), ...discovery.getProviders()];
  return {
    prototypes: new Set(classes.flatMap(({ metatype }) => prototypeOf(metatype))),
    tokens: classes.flatMap(({ token }) => prototypeOf(token)),
    providers: () =>
      discovery
        .getProviders()
        .flatMap((provider) => [provider, ...provider.getStaticTransientInstances()])
        .map((wrapper): unknown => wrapper?.instance),
  };
}

function prototypeOf(type: unknown): object | [] {
  return (type as { prototype?: object } | null | undefined)?.prototype ?? [];
}

/** Prepares the application's handlers. Nest reads their metadata before it calls any hook. */
export function connectTransports({ application }: LockRuntime, config: ApplicationConfig): void {
  for (const prototype of application.prototypes) {
    const conflicting = declarationsOf(prototype).filter(({ mayConflict }) => mayConflict);
    for (const handler of handlersOf(prototype)) {
      bindInterceptor(handler);
      if (conflicting.some(({ site }) => site.property === handler.name)) documentConflict(handler);
    }
  }
  // Routes pay for an interceptor only if an option needs one.
  const { cancelOnDisconnect, retryAfter } = application;
  if (cancelOnDisconnect || retryAfter !== undefined || anyNeedsRequest()) {
    config.addGlobalInterceptor(new LockInterceptor(retryAfter));
  }
}

/** Throws if a decorator asks for something that the application's stores lack. */
export function checkDecorators(runtime: LockRuntime): void {
  for (const prototype of runtime.application.prototypes) {
    for (const declaration of declarationsOf(prototype)) declaration.check(runtime);
  }
}
