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
import { type Change, Edit } from './queue/edit.js';
import { Editor } from './queue/editor.js';
import { KnownRows } from './queue/known-rows.js';
import { Queues } from './queue/queues.js';
import { SqlReservations } from './queue/reservations.js';
import { waitingIn, Watcher } from './queue/watcher.js';
import { pagesWith, type Range, type Row } from './session/rows.js';
import type { Dialect } from './session/session.js';
import { SqlSweeper } from './sweeper.js';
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
  private readonly known: KnownRows;
  private readonly watcher: Watcher;
  private readonly sweeper: SqlSweeper;
  private readonly inspections = new RequestBatcher(systemClock, {
    send: (names: string[]) => this.queues.read(names),
    concurrency: 1,
    mergesKeys: true,
  });
  private batches: number;

  constructor(
    dialect: Dialect,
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
    this.known = new KnownRows(context.owner, context.ttl);
    this.records = new SqlRecords(table, context);
    this.reservations = new SqlReservations(this.editKey.bind(this), table.marker);
    this.watcher = new Watcher(table, this.queues, this.known, dialect, context);
    const saveAll = this.saveAll.bind(this);
    this.sweeper = new SqlSweeper(table, this.queues, context.ttl, saveAll, () =>
      this.restIfIdle(),
    );
  }

  async send(requests: readonly TicketRequest[]): Promise<TicketStatus[]> {
    const sentAt = now();
    const batch = ++this.batches;
    const leases = requests.some(({ action }) => action !== 'remove');
    const confirmed = leases ? this.table.beforeLease() : undefined;
    if (confirmed) await confirmed;
    const inCrowd = requests.filter((request) => this.watcher.renewsInCrowd(request));
    const answered = inCrowd.length > 0 ? await this.watcher.renewOutside(inCrowd) : undefined;
    const statuses = requests.map((request) => answered?.get(request));

    // For each key, the places of its requests in the batch, and the edit that carries them out.
    const byKey = new Map<string, { places: number[]; edit: Edit<TicketStatus[]> }>();
    for (const [place, { ticket }] of requests.entries()) {
      if (statuses[place]) continue;
      if (!byKey.has(ticket.key)) {
        const places: number[] = [];
        const edit = this.known.edit(this.nameOf(ticket.key), sentAt, (draft) =>
          places.map((at) => draft.apply(requests[at]!, this.context.ttl, batch)),
        );
        byKey.set(ticket.key, { places, edit });
      }
      byKey.get(ticket.key)!.places.push(place);
    }
    await this.editor.edit(
      Array.from(byKey.values(), ({ edit }) => edit),
      this.table.writers,
    );

    for (const { places, edit } of byKey.values()) {
      places.forEach((place, at) => (statuses[place] = this.answer(requests[place]!, edit, at)));
      this.conclude(edit);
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
    const { reader } = this.table;
    const read = (range: Range): Promise<Row[]> => reader.use((session) => session.page(range));
    for await (const rows of pagesWith(this.nameOf(prefix), read)) {
      yield (await this.queues.load(rows, reader))
        .filter((loaded) => loaded instanceof Draft)
        .map((draft) => ({ key: draft.row.name.slice(length), tickets: draft.records() }))
        .filter(({ tickets }) => tickets.length > 0);
    }
  }

  ping(): Promise<void> {
    return this.table.ping();
  }

  close(): Promise<void> {
    this.sweeper.stop();
    this.watcher.close();
    return this.table.close();
  }

  /** Stops listening if the instance has been without a ticket for a while, and says whether it has. */
  private restIfIdle(): boolean {
    const time = now();
    const after = Math.min(IDLE_AFTER.most, Math.max(IDLE_AFTER.least, 3 * this.context.ttl));
    return time >= this.table.usedAt + after && !this.known.hasAny(time) && this.watcher.rest();
  }

  /** No namespace has a slash, so no two namespaces share a name. */
  private nameOf(key: string): string {
    return `${this.context.namespace}/${key}`;
  }

  /** What the core is told of a request. In a pause, only those who already hold a key go on holding it. */
  private answer(request: TicketRequest, edit: Edit<TicketStatus[]>, at: number): TicketStatus {
    if (edit.error) return { state: 'failed', error: edit.error, keyOnly: true };
    const { id } = request.ticket;
    // A ticket that this very edit may have removed has not gone missing.
    const removed = edit.savedResults.some((statuses) => statuses[at]!.state === 'removed');
    const status: TicketStatus = removed ? { state: 'removed' } : edit.result[at]!;
    const { state } = status;
    const pause = (state === 'waiting' || state === 'granted') && this.table.marker.pause;
    const paused = pause && (request.action === 'queue' || this.watcher.watches(id));
    if (!paused && state !== 'waiting') {
      this.watcher.unwatch(id);
      return status;
    }
    this.watcher.watch(edit.name, id);
    return paused ? { state: 'paused', pause } : waitingIn(edit.draft!);
  }

  private async editKey<T>(key: string, change: Change<T>): Promise<T> {
    await this.table.beforeEdit();
    const edit = new Edit(this.nameOf(key), now(), change);
    try {
      return await this.editor.editOnce(edit);
    } finally {
      for (const id of this.ownAmong(edit.woken)) this.watcher.hint(id);
    }
  }

  /** A draft leaves out expired tickets by itself, so these edits have nothing to change. */
  private async saveAll(drafts: readonly Draft[]): Promise<void> {
    const edits = drafts.map((draft) => new Edit(draft.row.name, now(), () => {}, draft));
    await this.editor.edit(edits, this.table.reader);
    for (const edit of edits) this.conclude(edit);
  }

  /** Passes on what an edit did to this instance's other tickets. */
  private conclude({ error, draft, woken, askedAt }: Edit): void {
    if (error) return;
    for (const id of this.ownAmong(woken)) {
      // The answer that says that it waits is still on its way.
      if (!this.watcher.watches(id)) this.context.recheck(id);
    }
    this.known.remember(draft!, askedAt);
    this.watcher.observe(draft!);
  }

  /** The database sends an instance no hint of its own writes. */
  private ownAmong(ticketIds: readonly string[]): string[] {
    return ticketIds.filter((id) => ownerOf(id) === this.context.owner);
  }
}
