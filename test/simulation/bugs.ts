/** A mistake to make on purpose: `right`, which stands once in the file, becomes `wrong`. */
export interface Bug {
  readonly name: string;
  readonly file: string;
  readonly right: string;
  readonly wrong: string;
}

export const BUGS: Bug[] = [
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
    file: 'lib/core/lease/lease.ts',
    right: 'this.served++',
    wrong: '0',
  },
  {
    name: 'A turn lasts a second',
    file: 'lib/core/queue/key-queue.ts',
    right: 'turnEnds = time +',
    wrong: 'turnEnds = time + 1000 +',
  },
  {
    name: 'A fork enters its holder',
    file: 'lib/core/acquire/nesting.ts',
    right: 'always || this.awaits(lock)',
    wrong: 'true',
  },
  {
    name: 'A nested writer enters beside a reader',
    file: 'lib/core/queue/nested-queue.ts',
    right: '!first && this.isAlone()',
    wrong: '!first',
  },
  {
    name: 'A transaction lets go before its end',
    file: 'lib/core/acquire/transaction.ts',
    right: 'if (this.over) return false;',
    wrong: 'return false;',
  },
  {
    name: 'A caller is let in after its deadline',
    file: 'lib/core/queue/key-queue.ts',
    right: 'time <= lastChance',
    wrong: 'true',
  },
  {
    name: 'A ticket whose request failed is not removed',
    file: 'lib/core/lease/lease.ts',
    right: 'if (this.queueings === 0) return this.end();',
    wrong: "if (this.queueings === 0 || this.state === 'new') return this.end();",
  },
  {
    name: 'A store that lost its data does not pause',
    file: 'lib/core/store/pause.ts',
    right: 'if (signs.markerExpected)',
    wrong: 'if (false)',
  },
  {
    name: 'A fork is taken for a deadlock',
    file: 'lib/core/acquire/nesting.ts',
    right: 'locks.filter((lock) => this.awaits(lock))',
    wrong: 'locks',
  },
];
