// A wallet over HTTP. Each route moves 1 between two accounts, by reads and writes that a race would spoil.
import { NestFactory, REQUEST } from '@nestjs/core';
import * as nest from '@nestjs/common';
import { catchError, concatMap, defer, finalize, lastValueFrom } from 'rxjs';
import { DataSource } from 'typeorm';
import type * as Package from '../../lib/index.js';
import { channel } from '../chaos/channel.js';
import { openStyles, type Query, withRunner } from './wallet-styles.js';

async function add(query: Query, id: number, amount: number) {
  const [{ balance }] = await query(`SELECT balance FROM accounts WHERE id = ${id}`);
  await query(`UPDATE accounts SET balance = ${balance + amount} WHERE id = ${id}`);
}

const queryOf = (manager: any) => (text: string) => manager.query(text);

class UnitOfWork {
  readonly #manager: unknown;

  constructor(manager: unknown) {
    this.#manager = manager;
  }

  query = (text: string) => queryOf(this.#manager)(text);
}

/** `entry` is the package's main file. It resolves to the application's address. */
async function open({ entry, url }: { entry: string; url: string }) {
  const { DistributedLockModule, Locked, LockService, Once }: typeof Package = await import(entry);
  const type = url.startsWith('postgres') ? 'postgres' : 'mariadb';
  const source = await new DataSource({ type, url }).initialize();

  class TransactionInterceptor implements nest.NestInterceptor {
    async intercept(context: nest.ExecutionContext, next: nest.CallHandler) {
      const runner = source.createQueryRunner();
      await runner.startTransaction();
      context.switchToHttp().getRequest().manager = runner.manager;
      return next.handle().pipe(
        concatMap((result) => runner.commitTransaction().then(() => result)),
        catchError((error) => runner.rollbackTransaction().then(() => Promise.reject(error))),
        finalize(() => void runner.release()),
      );
    }
  }

  @nest.Injectable({ scope: nest.Scope.REQUEST })
  class Accounts {
    constructor(@nest.Inject(REQUEST) private readonly request: any) {}

    @Locked('wallet')
    async add(id: number, amount: number) {
      await add(queryOf(this.request.manager), id, amount);
    }

    @Once('payment:#<args.id>', { keep: '1m' })
    async pay(id: string) {
      await this.request.manager.query(`INSERT INTO payments VALUES ('${id}')`);
    }
  }

  @nest.Controller()
  @nest.UseInterceptors(new TransactionInterceptor())
  class InterceptedController {
    constructor(@nest.Inject(Accounts) private readonly accounts: Accounts) {}

    @nest.Post('interceptor')
    async transfer() {
      await this.accounts.add(1, -1);
      await this.accounts.add(2, 1);
    }

    @nest.Post('interceptor-at-once')
    async transferAtOnce() {
      await Promise.all([this.accounts.add(1, -1), this.accounts.add(2, 1)]);
    }

    @nest.Post('pay/:id/:outcome')
    async pay(@nest.Param('id') id: string, @nest.Param('outcome') outcome: string) {
      await this.accounts.pay(id);
      await this.accounts.pay(id);
      if (outcome === 'declined') throw new nest.BadRequestException();
    }
  }

  /** The docs' way to lock outside the transaction. */
  class WalletLock implements nest.NestInterceptor {
    constructor(@nest.Inject(LockService) private readonly locks: Package.LockService) {}

    intercept(_: nest.ExecutionContext, next: nest.CallHandler) {
      return defer(() => this.locks.withLock('wallet', () => lastValueFrom(next.handle())));
    }
  }

  @nest.Controller()
  class WalletController {
    constructor(@nest.Inject(LockService) private readonly locks: Package.LockService) {}

    @nest.Post('outside')
    @nest.UseInterceptors(WalletLock, new TransactionInterceptor())
    async outside(@nest.Req() { manager }: any) {
      await add(queryOf(manager), 1, -1);
      await add(queryOf(manager), 2, 1);
    }

    @nest.Post('context')
    context() {
      return withRunner(source, (manager) => this.inContext({ context: { manager } }));
    }

    @nest.Post('private')
    hidden() {
      return withRunner(source, (manager) => this.inUnit(new UnitOfWork(manager)));
    }

    @nest.Post('with-lock/:style')
    async transfer(@nest.Param('style') style: string) {
      await styles[style]!(async (query) => {
        await this.locks.withLock('wallet', () => add(query, 1, -1));
        await this.locks.withLock('wallet', () => add(query, 2, 1));
      });
    }

    @Locked('wallet')
    async inContext({ context }: any) {
      await add(queryOf(context.manager), 1, -1);
      await add(queryOf(context.manager), 2, 1);
    }

    @Locked('wallet')
    async inUnit({ query }: UnitOfWork) {
      await add(query, 1, -1);
      await add(query, 2, 1);
    }
  }

  @nest.Module({
    imports: [DistributedLockModule.forRoot({ store: url })],
    controllers: [InterceptedController, WalletController],
    providers: [Accounts],
  })
  class WalletModule {}
  const app = await NestFactory.create(WalletModule, { logger: ['warn', 'error'] });
  await app.listen(0, '127.0.0.1');
  // After start-up, which therefore finds none of these clients.
  const styles = await openStyles(url, source);
  return app.getUrl();
}

const methods = { open };
export type WalletProcess = typeof methods;

channel(process, methods);
process.on('disconnect', () => process.exit());
