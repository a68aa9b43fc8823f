import { randomInt } from 'node:crypto';
import { systemClock } from '../../base/clock.js';
import { RequestBatcher } from '../../base/request-batcher.js';
import { now } from '../../base/time.js';
import type {
  KeyRecord,
  StoreConnection,
  StoreContext,
  TicketRecord,
  TicketRequest,
  TicketStatus,
} from '../../core/store/contract.js';
import type { StoreDescription } from '../../core/store/stall.js';
import { ownerOf } from '../../core/store/ticket-id.js';
import type { Safety } from '../shared-options.js';
import { Draft } from './queue/draft.js';
import { Editor } from './queue/editor.js';
import { KnownRows, untilFirstEnd } from './queue/known-rows.js';
import { Queues } from './queue/queues.js';
import { SqlReservations } from './queue/reservations.js';
import { SharedEdits } from './queue/shared-edits.js';
import { TicketEdit } from './queue/ticket-edit.js';
import { Watcher } from './queue/watcher.js';
import type { Dialect } from './session/dialect.js';
import { Sweeper } from './sweeper.js';
import { SqlRecords } from './table/records.js';
import { Table } from './table/table.js';

/** An instance with no ticket goes quiet after three `ttl`s, within these bounds in milliseconds. */
const IDLE_AFTER = { least: 3000, most: 25_000 };

/** The SQL store: one row for each key in use, which holds the key's whole queue. */
export class SqlConnection implements StoreConnection {
  /** Not left to the default: on PostgreSQL each key takes a place in the server's lock table. */
  readonly batchSize = 128;
  readonly concurrency = 2;
  /** Large, so that a busy event loop needs few turns to renew many locks. */
  readonly renewals = { batchSize: 2000, concurrency: 1 };
  readonly records: SqlRecords;
  readonly reservations: SqlReservations;

  private readonly table: Table;
  private readonly queues: Queues;
  private readonly editor: Editor;
  private readonly shared: SharedEdits;
  private readonly known: KnownRows;
  private readonly watcher: Watcher;
  private readonly sweeper: Sweeper;
  private readonly inspections = new RequestBatcher(systemClock, {
    send: (names: string[]) => this.queues.read(names),
    concurrency: 1,
    mergesKeys: true,
  });
  private batches: number;
  private stopListening: (() => void) | undefined;
  private closed = false;

  constructor(
    private readonly dialect: Dialect,
    private readonly context: StoreContext,
    options: Safety,
    readonly describe: () => StoreDescription,
  ) {
    // A ticket that shows a batch's number counts as renewed by it, so the thread's have to differ.
    this.batches = context.renewsOnly ? randomInt(2 ** 44, 2 ** 48) : 0;
    const writers = this.concurrency + this.renewals.concurrency;
    const table = (this.table = new Table(dialect, context, options, writers));
    this.queues = new Queues(table);
    this.editor = new Editor(table, this.queues, context);
    this.shared = new SharedEdits(table, this.queues, this.editor, context, ({ woken }) => {
      for (const id of woken) if (ownerOf(id) === context.owner) this.watcher.hint(id);
    });
    this.known = new KnownRows(context.owner, context.ttl);
    this.records = new SqlRecords(table, context);
    this.reservations = new SqlReservations(this.editKey.bind(this), table.marker);
    this.watcher = new Watcher(context, {
      paused: () => table.marker.pause !== undefined,
      look: (names, whole) => this.look(names, whole),
    });
    this.sweeper = new Sweeper(table, this.queues, context.ttl, {
      save: (drafts) => this.saveAll(drafts),
      idle: () => this.restIfIdle(),
    });
  }

  async send(requests: readonly TicketRequest[]): Promise<TicketStatus[]> {
    const sentAt = now();
    const batch = ++this.batches;
    const leases = requests.some(({ action }) => action !== 'remove');
    const confirmed = leases ? this.table.beforeLease() : undefined;
    if (confirmed) await confirmed;
    const inCrowd = requests.filter((request) => this.renewsInCrowd(request));
    const answered = inCrowd.length > 0 ? await this.renewOutside(inCrowd) : undefined;
    const statuses = requests.map((request) => answered?.get(request));

    const edits = new Map<string, TicketEdit>();
    for (const [index, request] of requests.entries()) {
      if (statuses[index]) continue;
      const name = this.nameOf(request.ticket.key);
      const edit =
        edits.get(name) ??
        new TicketEdit(
          name,
          this.known.guess(name, sentAt),
          this.context.ttl,
          batch,
          this.known.isFresh(name, sentAt),
        );
      edits.set(name, edit.add(index, request));
    }
    await this.editor.edit([...edits.values()], this.table.writers, sentAt);

    for (const edit of edits.values()) {
      for (const { index, request, status } of edit.steps) {
        statuses[index] = this.answer(edit, request, status);
      }
      if (edit.draft) this.conclude(edit.draft, edit.woken, sentAt);
    }
    return statuses as TicketStatus[];
  }

  revoke(key: string): Promise<number> {
    return this.editKey(key, (draft) => draft.revoke());
  }

  async inspect(key: string): Promise<TicketRecord[]> {
    const loaded = await this.inspections.ask(this.nameOf(key));
    if (loaded instanceof Draft) return loaded.records();
    throw loaded;
  }

  async *list(prefix: string): AsyncIterable<KeyRecord[]> {
    const { length } = this.nameOf('');
    for await (const drafts of this.queues.list(this.nameOf(prefix))) {
      yield drafts
        .map((draft) => ({ key: draft.row.name.slice(length), tickets: draft.records() }))
        .filter(({ tickets }) => tickets.length > 0);
    }
  }

  ping(): Promise<void> {
    return this.table.ping();
  }

  close(): Promise<void> {
    this.closed = true;
    this.sweeper.stop();
    this.stopListening?.();
    this.watcher.close();
    return this.table.close();
  }

  /** Stops listening if the instance has been without a ticket for a while, and says whether it has. */
  private restIfIdle(): boolean {
    const time = now();
    const after = Math.min(IDLE_AFTER.most, Math.max(IDLE_AFTER.least, 3 * this.context.ttl));
    if (time < this.table.usedAt + after || this.known.hasAny(time) || this.watcher.busy)
      return false;
    this.stopListening?.();
    this.stopListening = undefined;
    this.watcher.listening(false);
    return true;
  }

  /** No namespace has a slash, so no two namespaces share a name. */
  private nameOf(key: string): string {
    return `${this.context.namespace}/${key}`;
  }

  /** What the core is told of a step. In a pause, only those who already hold a key go on holding it. */
  private answer(edit: TicketEdit, request: TicketRequest, status: TicketStatus): TicketStatus {
    const { id } = request.ticket;
    const { state } = status;
    if (state === 'failed') return status;
    const pause = (state === 'waiting' || state === 'granted') && this.table.marker.pause;
    const paused = pause && (request.action === 'queue' || this.watcher.waiter(id));
    if (!paused && state !== 'waiting') {
      this.watcher.unwatch(id);
      return status;
    }
    if (!this.closed) {
      this.watcher.watch(edit.name, id);
      this.stopListening ??= this.dialect.listen?.(this.watcher);
    }
    return paused ? { state: 'paused', pause } : waitingIn(edit.draft!);
  }

  private renewsInCrowd({ action, ticket }: TicketRequest): boolean {
    return action === 'renew' && this.watcher.waiter(ticket.id)?.inCrowd === true;
  }

  /** Answers the renewals of those tickets that a look at their queue's front shows to be waiting. */
  private async renewOutside(
    requests: readonly TicketRequest[],
  ): Promise<Map<TicketRequest, TicketStatus>> {
    const wanted = new Map<string, string[]>();
    for (const { ticket } of requests) {
      const name = this.nameOf(ticket.key);
      wanted
        .set(name, wanted.get(name) ?? [])
        .get(name)!
        .push(ticket.id);
    }
    const holders = this.watcher.mostHolders([...wanted.keys()]);
    const heads = await this.queues.heads([...wanted], holders, this.table.writers);
    for (const head of heads.values()) this.watcher.observe(head);

    const headOf = ({ ticket }: TicketRequest): Draft => heads.get(this.nameOf(ticket.key))!;
    const waiting = requests.filter((request) => headOf(request) && this.renewsInCrowd(request));
    if (waiting.length === 0) return new Map();
    const ids = waiting.map(({ ticket }) => ticket.id);
    for (const id of ids) this.watcher.waiter(id)!.renewedOutside = true;
    const renewed = await this.queues.renewOutside(ids, this.context.ttl);
    return new Map(
      waiting.filter((_, at) => renewed[at]).map((one) => [one, waitingIn(headOf(one))]),
    );
  }

  private async look(names: string[], whole: boolean): Promise<Draft[]> {
    const askedAt = now();
    const wanted = whole ? [] : names.map((name) => [name, []] as const);
    const heads = await this.queues.heads(
      wanted,
      this.watcher.mostHolders(names),
      this.table.reader,
    );
    const others = await this.queues.read(names.filter((name) => !heads.has(name)));
    const drafts = [...heads.values(), ...others.filter((loaded) => loaded instanceof Draft)];
    for (const draft of drafts) this.known.remember(draft, askedAt);
    return drafts;
  }

  private async editKey<T>(key: string, change: (draft: Draft) => T): Promise<T> {
    await this.table.beforeEdit();
    return this.shared.edit(this.nameOf(key), change);
  }

  private async saveAll(drafts: readonly Draft[]): Promise<void> {
    const askedAt = now();
    const edits = drafts.map((draft) => new TicketEdit(draft.row.name, draft, 0, 0));
    await this.editor.edit(edits, this.table.reader);
    for (const { draft, woken } of edits) if (draft) this.conclude(draft, woken, askedAt);
  }

  /** Passes on what an edit did to this instance's other tickets, of which no hint will come. */
  private conclude(draft: Draft, woken: readonly string[], askedAt: number): void {
    for (const id of woken) {
      // The answer that says that it waits is still on its way.
      if (ownerOf(id) === this.context.owner && !this.watcher.waiter(id)) this.context.recheck(id);
    }
    this.known.remember(draft, askedAt);
    this.watcher.observe(draft);
  }
}

/** Grants are pushed or polled for, so the core need only ask when a holder may have expired. */
function waitingIn(draft: Draft): TicketStatus {
  const holders = draft.tickets.filter(({ state }) => state !== 'waiting');
  return { state: 'waiting', pollAfter: untilFirstEnd(draft, holders) + 1 };
}
