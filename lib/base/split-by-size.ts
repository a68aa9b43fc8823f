/** The items in order, in as few runs as keep each within `most`. A larger item is alone in its run. */
export function splitBySize<Item>(
  items: readonly Item[],
  most: number,
  sizeOf: (item: Item) => number,
): Item[][] {
  const runs: Item[][] = [];
  let room = -1;
  for (const item of items) {
    const size = sizeOf(item);
    if (size > room) {
      runs.push([]);
      room = most;
    }
    runs.at(-1)!.push(item);
    room -= size;
  }
  return runs;
}

/** The items in order, `size` at a time. */
export function chunks<Item>(items: readonly Item[], size: number): Item[][] {
  return splitBySize(items, size, () => 1);
}
