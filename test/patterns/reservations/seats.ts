import type { Reservation } from '../../../lib/index.js';
import type { Instance } from '../fixture.js';

export const ANN = { owner: 'ann' };

export const seats = (count: number) =>
  Array.from({ length: count }, (_, index) => `seat:${index}`);

export const tokensOf = (holder: Pick<Reservation, 'keys' | 'fencingTokenOf'>) =>
  holder.keys.map((key) => holder.fencingTokenOf(key));

export const heldKeys = async ({ locker }: Instance) => (await locker.list()).map(({ key }) => key);

export const endOf = async ({ locker }: Instance, key: string) =>
  Number((await locker.inspect(key)).holders[0]?.reservedUntil);
