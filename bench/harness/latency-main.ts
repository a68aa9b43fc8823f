// A proxy that holds every request for a while. Timers only count whole milliseconds, and may be
// off by one, so this process sleeps in short steps instead.
import { once } from 'node:events';
import { type AddressInfo, connect, createServer, type Socket } from 'node:net';
import { answer } from './child.js';

const STEP = 0.15;
const delay = Number(process.argv[2]);
const neverSet = new Int32Array(new SharedArrayBuffer(4));
const held: { due: number; chunk: Buffer; to: Socket }[] = [];

function deliver(): void {
  Atomics.wait(neverSet, 0, 0, Math.min(STEP, held[0]!.due - performance.now()));
  while (held[0] && held[0].due <= performance.now()) {
    const { chunk, to } = held.shift()!;
    to.write(chunk);
  }
  if (held.length > 0) setImmediate(deliver);
}

answer(async ({ port }: { port: number }) => {
  const server = createServer({ noDelay: true }, (client) => {
    const to = connect({ port, host: '127.0.0.1', noDelay: true });
    client.on('data', (chunk: Buffer) => {
      if (held.push({ due: performance.now() + delay, chunk, to }) === 1) setImmediate(deliver);
    });
    client.on('error', () => {}).on('close', () => to.destroy());
    to.on('error', () => client.destroy()).pipe(client);
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  return (server.address() as AddressInfo).port;
});
