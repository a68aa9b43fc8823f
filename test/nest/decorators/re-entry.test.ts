import { setImmediate as tick } from 'node:timers/promises';
import { Controller, Injectable, Post } from '@nestjs/common';
import { CommandBus, CommandHandler, CqrsModule, EventBus, EventsHandler } from '@nestjs/cqrs';
import { EventEmitter2, EventEmitterModule, OnEvent } from '@nestjs/event-emitter';
import { concatMap, defer, from, lastValueFrom, Observable, of, Subject, tap } from 'rxjs';
import { describe, expect, it } from 'vitest';
import { LockBusyError, Locked, LockService } from '../../../lib/index.js';
import { gate, startApp } from '../app.js';

class Bonus {}
class BonusEarned {}

@Injectable()
class Account {
  balance = 0;
  readonly tokens = new Set<bigint>();
  readonly added = gate();

  constructor(private readonly locks: LockService) {}

  /** Reads, lets `between` run, and adds 100 to what it read. */
  @Locked('account')
  async deposit(between: () => unknown) {
    const read = this.read();
    between();
    for (let turn = 0; turn < 5; turn++) await tick();
    this.balance = read + 100;
  }

  @Locked('account')
  async hold<T>(work: () => T) {
    this.read();
    return work();
  }

  @OnEvent('bonus', { suppressErrors: false })
  @Locked('account', { wait: '5s' })
  async addBonus() {
    this.balance = this.read() + 5;
    this.added.open();
  }

  @Locked('account')
  stream(make: () => Observable<unknown>): Observable<unknown> {
    this.read();
    return make();
  }

  @Locked('account')
  inferredStream(make: () => Observable<unknown>) {
    this.read();
    return make();
  }

  @Locked('other')
  otherStream(make: () => Observable<unknown>): Observable<unknown> {
    return make();
  }

  @Locked('other')
  otherInferred(make: () => Observable<unknown>) {
    return make();
  }

  @Locked('other')
  async holdOther<T>(work: () => T) {
    return work();
  }

  @Locked('account', { wait: 0 })
  async now() {}

  @Locked('account', { wait: 0, reentrant: 'always' })
  async always() {}

  private read() {
    this.tokens.add(this.locks.current()!.fencingToken);
    return this.balance;
  }
}

@CommandHandler(Bonus)
class BonusHandler {
  constructor(private readonly account: Account) {}

  @Locked('account', { wait: '5s' })
  async execute() {
    await this.account.addBonus();
  }
}

@EventsHandler(BonusEarned)
class BonusListener {
  constructor(private readonly account: Account) {}

  handle() {
    return this.account.addBonus();
  }
}

@Controller()
class Routes {
  constructor(private readonly account: Account) {}

  @Post('bonus')
  @Locked('account')
  bonus() {
    return this.account.addBonus();
  }
}

async function start() {
  const started = await startApp({
    imports: [EventEmitterModule.forRoot(), CqrsModule.forRoot()],
    controllers: [Routes],
    providers: [Account, BonusHandler, BonusListener],
  });
  const { app } = started;
  return {
    ...started,
    account: app.get(Account),
    emitter: app.get(EventEmitter2),
    commands: app.get(CommandBus),
    events: app.get(EventBus),
  };
}
type App = Awaited<ReturnType<typeof start>>;
type Case<T = unknown> = [string, (app: App) => T];

it.each<Case>([
  ['a service', ({ account }) => account.addBonus()],
  ['emitAsync', ({ emitter }) => emitter.emitAsync('bonus')],
  ['a CQRS command', ({ commands }) => commands.execute(new Bonus())],
  ['a lock on another key', ({ account }) => account.holdOther(() => account.addBonus())],
  ['withLock', ({ account, locks }) => locks.withLock('account', () => account.addBonus())],
])('a call that its holder awaits through %s enters', async (_, nested) => {
  const app = await start();
  await app.account.hold(() => nested(app));
  expect([app.account.balance, app.account.tokens.size]).toEqual([5, 1]);
});

it("a locked route's call to a locked service enters", async () => {
  const { post, account } = await start();
  expect((await post('/bonus')).status).toBe(201);
  expect(account.balance).toBe(5);
});

it.each<Case>([
  ['emit', ({ emitter }) => emitter.emit('bonus')],
  ['emitAsync', ({ emitter }) => emitter.emitAsync('bonus')],
  ['a CQRS event', ({ events }) => events.publish(new BonusEarned())],
  ['a CQRS command', ({ commands }) => commands.execute(new Bonus())],
  ['a timer', ({ account }) => setImmediate(() => void account.addBonus())],
  ['a subscription', ({ account }) => defer(() => account.addBonus()).subscribe()],
])('a call by %s that nobody awaits runs after the holder, with a new token', async (_, fork) => {
  const app = await start();
  await app.account.deposit(() => fork(app));
  await app.account.added.opened;
  expect([app.account.balance, app.account.tokens.size]).toEqual([105, 2]);
});

it("another request's call waits, although a queue runs it in the holder's context", async () => {
  const { account, locks } = await start();
  const [queue, queued] = [new Subject<() => Promise<unknown>>(), gate()];
  queue.pipe(concatMap((job) => job())).subscribe();
  let borrowed: unknown;
  const first = account.deposit(() => {
    queue.next(() => tick());
    queued.open();
  });
  await queued.opened;
  queue.next(() => ((borrowed = locks.current()?.keys), account.addBonus()));
  await Promise.all([first, account.added.opened]);
  expect([borrowed, account.balance]).toEqual([['account'], 105]);
});

describe.each(['stream', 'inferredStream'] as const)('a locked %s', (method) => {
  const bonus = ({ account }: App) => defer(() => account.addBonus());

  it.each<Case<Observable<unknown>>>([
    ['a deferred promise', bonus],
    ['a promise that it made at once', ({ account }) => from(account.addBonus())],
    ['a later promise', ({ account }) => from(tick()).pipe(concatMap(() => account.addBonus()))],
    [
      'withLock',
      ({ account, locks }) => defer(() => locks.withLock('account', () => account.addBonus())),
    ],
    ['a stream', (app) => app.account.stream(() => bonus(app))],
    ['an inferred stream', (app) => app.account.inferredStream(() => bonus(app))],
    ['an inferred stream on another key', (app) => app.account.otherInferred(() => bonus(app))],
    ['a stream on another key', (app) => app.account.otherStream(() => bonus(app))],
    [
      'a promise on another key',
      ({ account }) => defer(() => account.holdOther(() => account.addBonus())),
    ],
  ])('lends its lock to %s that it subscribes to', async (_, nested) => {
    const app = await start();
    await lastValueFrom(app.account[method](() => nested(app)));
    expect([app.account.balance, app.account.tokens.size]).toEqual([5, 1]);
  });

  it.each<Case>([
    ['an event', ({ emitter }) => emitter.emit('bonus')],
    ['a subscription on the side', (app) => bonus(app).subscribe()],
  ])('does not lend it to %s', async (_, fork) => {
    const app = await start();
    const body = of(1).pipe(
      tap(() => fork(app)),
      concatMap(async () => {
        for (let turn = 0; turn < 5; turn++) await tick();
        app.account.balance = 100;
      }),
    );
    await lastValueFrom(app.account[method](() => body));
    await app.account.added.opened;
    expect([app.account.balance, app.account.tokens.size]).toEqual([105, 2]);
  });
});

it("a wait that cannot be seen needs reentrant: 'always', as its error says", async () => {
  const { account } = await start();
  const through = (call: () => Promise<void>) => account.hold(() => lastValueFrom(defer(call)));
  const error = await through(() => account.now()).catch((cause) => cause);
  expect(error).toBeInstanceOf(LockBusyError);
  expect(error.message).toContain("'always'");
  await expect(through(() => account.always())).resolves.toBeUndefined();
});
