/** An item that carries its own place in a chain, and so can be in one chain only. */
export interface Linked<Item> {
  previous?: Item | undefined;
  next?: Item | undefined;
}

/** A list that any item can leave in constant time, and that allocates nothing as it grows. */
export class Chain<Item extends Linked<Item>> {
  first: Item | undefined;
  last: Item | undefined;
  size = 0;

  push(item: Item): void {
    item.previous = this.last;
    if (this.last) this.last.next = item;
    else this.first = item;
    this.last = item;
    this.size++;
  }

  /** Does nothing to an item that has already left. */
  remove(item: Item): void {
    const { previous, next } = item;
    if (!previous && item !== this.first) return;
    if (previous) previous.next = next;
    else this.first = next;
    if (next) next.previous = previous;
    else this.last = previous;
    item.previous = item.next = undefined;
    this.size--;
  }

  shift(): Item | undefined {
    const { first } = this;
    if (first) this.remove(first);
    return first;
  }

  /** A copy, so items may leave while it is read. */
  toArray(): Item[] {
    const items: Item[] = [];
    for (let item = this.first; item; item = item.next) items.push(item);
    return items;
  }
}
