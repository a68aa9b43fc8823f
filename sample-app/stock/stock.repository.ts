/** A product and how many of it are left. */
export interface Product {
  id: string;
  stock: number;
}

/** What a buyer has bought. */
export interface Order {
  id: string;
  lines: { id: string; quantity: number }[];
}

/** A product's new stock, and the fencing token that it was read with. */
export interface StockWrite extends Product {
  token: bigint;
}

/**
 * Plain reads and writes, with a fence against a holder that stalled and lost its lock.
 *
 * The fence rises on the read. If it rose only on the write, a late write could land between the
 * next holder's read and write, and the two would sell the same item.
 */
export abstract class StockRepository {
  /** Resolves to `false` if the product exists. */
  abstract create(product: Product): Promise<boolean>;

  abstract list(): Promise<Product[]>;

  /** Given a token, it also shuts out the writes of every holder with a smaller one. */
  abstract read(id: string, token?: bigint): Promise<number | undefined>;

  /** Writes all, or none if a product was since read with a larger token. Resolves to which. */
  abstract write(writes: readonly StockWrite[]): Promise<boolean>;

  abstract saveOrder(order: Order): Promise<void>;

  abstract readOrder(id: string): Promise<Order | undefined>;
}
