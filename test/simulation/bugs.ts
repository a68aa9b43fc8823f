/** A mistake to make on purpose: `right`, which stands once in the file, becomes `wrong`. */
export interface Bug {
  readonly name: string;
  readonly file: string;
  readonly right: string;
  readonly wrong: string;
}

export const BUGS: Bug[] = [
  {
    name: 'A call overtakes one with the same keys that stands by',
    file: 'lib/core/acquire/standby.ts',
    right: 'haveSameKeys(earlier, set) &&',
    wrong: 'false &&',
  },
  {
    name: 'A lease counts from its answer',
    file: 'lib/core/lease/lease.ts',
    right: 'sentAt + ttl * TRUSTED',
    wrong: 'time + ttl * TRUSTED',
  },
  {
    name: '`held` does not read the clock',
    file: 'lib/core/acquire/lock.ts',
    right: 'return false;\n    this.verify();',
    wrong: 'return false;',
  },
  {
    name: 'A lost lock returns its result',
    file: 'lib/core/acquire/hold.ts',
    right: 'if (loss) throw',
    wrong: 'if (false) throw',
  },
  {
    name: 'Callers in one turn share a token',
    file: 'lib/core/lease/turn.ts',
    right: 'this.served++',
    wrong: '0',
  },
  {
    name: 'A turn lasts a second',
    file: 'lib/core/lease/turn.ts',
    right: 'this.ends = time +',
    wrong: 'this.ends = time + 1000 +',
  },
  {
    name: 'A fork enters its holder',
    file: 'lib/core/reentry/nesting.ts',
    right: 'lock.running ? this.seen.includes(lock)',
    wrong: 'lock.running ? true',
  },
  {
    name: 'A fork enters a key that its transaction keeps',
    file: 'lib/core/reentry/nesting.ts',
    right: 'if (!standing && !vouched && !this.lends(keeper)) return undefined;',
    wrong: '',
  },
  {
    name: 'A nested writer enters beside a reader',
    file: 'lib/core/reentry/nested-queue.ts',
    right: '!first && this.isAlone()',
    wrong: '!first',
  },
  {
    name: 'A transaction lets go before its end',
    file: 'lib/core/transactions/membership.ts',
    right: 'if (keepers.length === 0) return lastWork;',
    wrong: 'return lastWork;',
  },
  {
    name: 'A caller is let in after its deadline',
    file: 'lib/core/queue/key-queue.ts',
    right: 'time <= lastChance',
    wrong: 'true',
  },
  {
    name: 'A ticket whose request failed is not removed',
    file: 'lib/core/lease/ticket-sender.ts',
    right: 'if (this.timesQueued === 0) return this.end();',
    wrong: "if (this.timesQueued === 0 || this.state === 'new') return this.end();",
  },
  {
    name: 'A store that lost its data does not pause',
    file: 'lib/core/store/pause.ts',
    right: 'if (signs.markerExpected)',
    wrong: 'if (false)',
  },
  {
    name: 'A fork is taken for a deadlock',
    file: 'lib/core/reentry/nesting.ts',
    right: 'locks.filter((lock) => this.seen.includes(lock))',
    wrong: 'locks',
  },
  {
    name: 'A savepoint that rolls back keeps its `once` run',
    file: 'lib/core/transactions/attempt.ts',
    right: 'return new Attempt(this.database, this);',
    wrong: 'return Object.create(this, { end: { value() {} } });',
  },
  {
    name: 'A `once` inside one for its key is recorded',
    file: 'lib/patterns/once/once-call.ts',
    right: 'marks.get(key)?.encloses(lock)',
    wrong: 'false',
  },
  {
    name: 'A result that the store fails to take is dropped',
    file: 'lib/patterns/once/run-mark.ts',
    right: 'wait: result ? MARK_LIFE : locker.ttl }).retry(write)',
    wrong: 'wait: 0 })',
  },
  {
    name: 'A cron body that throws runs on the next instance',
    file: 'lib/nest/cron/once-per-tick.ts',
    right: 'failure = { error };',
    wrong: 'throw error;',
  },
  {
    name: 'An instance that was cut off runs its old ticks',
    file: 'lib/nest/cron/once-per-tick.ts',
    right: 'let startBy = tick.next;',
    wrong: 'let startBy = Infinity;',
  },
  {
    name: 'A rollback leaves its reservation',
    file: 'lib/patterns/reservations/reservations.ts',
    right: 'if (transaction && made[0])',
    wrong: 'if (false)',
  },
  {
    name: 'A reservation whose record was evicted keeps its key',
    file: 'lib/patterns/reservations/removal.ts',
    right: 'if (!locker.keepsReservations) return;',
    wrong: 'return;',
  },
  {
    name: "The thread's renewal counts for two leases",
    file: 'lib/core/lease/lease.ts',
    right: 'this.token) this.extend(sentAt, ttl);',
    wrong: 'this.token) this.extend(sentAt, 2 * ttl);',
  },
  {
    name: 'The thread renews only while the event loop is blocked',
    file: 'lib/core/stall/stall-renewer.ts',
    right: 'late.length > 0 &&',
    wrong: 'late.length > 0 && blocked &&',
  },
  {
    name: "A lease expires before it reads the thread's renewals",
    file: 'lib/core/lease/lease.ts',
    right: 'if (time >= this.validUntil) this.owner',
    wrong: 'if (false) this.owner',
  },
];
