/** A ticket that some call holds. */
export interface HeldTicket {
  /** Its lease's number, from which its id follows. */
  readonly serial: number;
  readonly key: string;
  readonly limit: number;
  readonly token: number;
  /** Its id in the store, if that is not the lease's own. Otherwise empty. */
  readonly storedAs: string;
  /** Whether it is a reservation, which is extended rather than renewed. */
  readonly reserved: boolean;
  /** When the application sent the latest request of its own that renewed it. */
  readonly renewedAt: number;
}

export interface HeldEntry extends HeldTicket {
  /** When the holder's `maxHold` ends. */
  readonly until: number;
}

// The memory is counted in words of 8 bytes. The first has `beatAt`, and entries follow.
const FIRST_ENTRY = 1;
const FIRST_BYTES = 16_384;
/** An entry's words. Its first holds a version, which is odd while the entry is in use. */
const [SIZE, SERIAL, LIMIT, TOKEN, RESERVED, RENEWED_AT, UNTIL, KEY_LENGTH, ID_LENGTH, TEXT] = [
  1, 2, 3, 4, 5, 6, 7, 8, 9, 10,
];
/** Entries come in a few sizes and never move, so that a free one soon fits another ticket. */
const SMALLEST_ENTRY = 16;

/**
 * The tickets that are held, in memory that another thread can read while this one is blocked. A
 * body may block in the very tick of its grant, and a message for each grant would cost too much.
 */
export class HeldTickets {
  /** How many entries are in use. */
  count = 0;
  private words!: Float64Array;
  private counters!: Int32Array;
  private characters!: Uint16Array;
  private end = FIRST_ENTRY;
  /** The places of the free entries, by how often their size is doubled. */
  private readonly free: number[][] = [];

  constructor(memory = new SharedArrayBuffer(FIRST_BYTES)) {
    this.use(memory);
  }

  /** It is replaced by a larger one when it is full. */
  get memory(): SharedArrayBuffer {
    return this.words.buffer as SharedArrayBuffer;
  }

  /** When the holders' event loop was last seen to turn. */
  get beatAt(): number {
    return this.words[0]!;
  }

  set beatAt(time: number) {
    this.words[0] = time;
  }

  /** Returns the entry's place, which is never 0. */
  add({ serial, key, limit, token, storedAs, reserved, renewedAt }: HeldTicket): number {
    const place = this.allocate(TEXT + ((key.length + storedAs.length + 3) >> 2));
    const { words } = this;
    words[place + SERIAL] = serial;
    words[place + LIMIT] = limit;
    words[place + TOKEN] = token;
    words[place + RESERVED] = reserved ? 1 : 0;
    words[place + RENEWED_AT] = renewedAt;
    words[place + UNTIL] = Infinity;
    words[place + KEY_LENGTH] = key.length;
    words[place + ID_LENGTH] = storedAs.length;
    this.write(storedAs, this.write(key, (place + TEXT) * 4));
    Atomics.add(this.counters, place * 2, 1);
    this.count++;
    return place;
  }

  setRenewedAt(place: number, time: number): void {
    this.words[place + RENEWED_AT] = time;
  }

  setUntil(place: number, until: number): void {
    this.words[place + UNTIL] = until;
  }

  remove(place: number): void {
    Atomics.add(this.counters, place * 2, 1);
    this.free[doublingsFor(this.words[place + SIZE]!)]!.push(place);
    this.count--;
  }

  /**
   * The tickets that were last renewed by `renewedBy`. Each comes once, with the latest `until` of
   * its holders. Any thread may call it.
   */
  read(renewedBy = Infinity): HeldEntry[] {
    const { words, counters } = this;
    const entries = new Map<number, HeldEntry>();
    for (let place = FIRST_ENTRY; words[place + SIZE]; place += words[place + SIZE]!) {
      const version = Atomics.load(counters, place * 2);
      const wanted = version & 1 && words[place + RENEWED_AT]! <= renewedBy;
      const entry = wanted ? this.entryAt(place) : undefined;
      // An entry that changed while it was read may be a mix of two tickets.
      if (!entry || Atomics.load(counters, place * 2) !== version) continue;
      const other = entries.get(entry.serial);
      if (!other || other.until < entry.until) entries.set(entry.serial, entry);
    }
    return [...entries.values()];
  }

  private entryAt(place: number): HeldEntry {
    const word = (offset: number): number => this.words[place + offset]!;
    const text = (from: number, length: number): string =>
      Buffer.from(this.memory, (place + TEXT) * 8 + from * 2, length * 2).toString('utf16le');
    return {
      serial: word(SERIAL),
      key: text(0, word(KEY_LENGTH)),
      limit: word(LIMIT),
      token: word(TOKEN),
      storedAs: text(word(KEY_LENGTH), word(ID_LENGTH)),
      reserved: word(RESERVED) === 1,
      renewedAt: word(RENEWED_AT),
      until: word(UNTIL),
    };
  }

  /** Returns where the text ends. For short texts a loop is faster than `Buffer#write`. */
  private write(text: string, start: number): number {
    const { characters } = this;
    for (let index = 0; index < text.length; index++) {
      characters[start + index] = text.charCodeAt(index);
    }
    return start + text.length;
  }

  private allocate(needed: number): number {
    const doublings = doublingsFor(needed);
    return (this.free[doublings] ??= []).pop() ?? this.append(SMALLEST_ENTRY << doublings);
  }

  private append(size: number): number {
    const { words, counters, end: place } = this;
    this.end += size;
    if (this.end > words.length) {
      this.use(new SharedArrayBuffer(words.byteLength * 2));
      this.counters.set(counters);
    }
    this.words[place + SIZE] = size;
    return place;
  }

  private use(memory: SharedArrayBuffer): void {
    this.words = new Float64Array(memory);
    this.counters = new Int32Array(memory);
    this.characters = new Uint16Array(memory);
  }
}

function doublingsFor(words: number): number {
  return 32 - Math.clz32((words - 1) / SMALLEST_ENTRY);
}
