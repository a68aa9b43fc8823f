// First, as Node 20 cannot require Nest for a CommonJS library while it is still importing it.
import '@nestjs/core';
import { channel } from '../chaos/channel.js';
import type { OrmName } from './orms.js';
import { openShop } from './shop.js';

let shop: Awaited<ReturnType<typeof openShop>>;

const methods = {
  /** `entry` is the package's main file. */
  async open({ entry, name, url }: { entry: string; name: OrmName; url: string }) {
    shop = await openShop(await import(entry), name, url, url);
  },
  order: (count: number) => shop.order(count),
  close: () => shop.close(),
};
export type ShopProcess = typeof methods;

channel(process, methods);
process.on('disconnect', () => process.exit());
