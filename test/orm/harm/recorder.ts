import { once } from 'node:events';
import { type AddressInfo, connect, createServer } from 'node:net';

/** Takes the first whole message from what a client has sent: its length, and its text if it counts. */
type Reader = (bytes: Buffer, isFirst: boolean) => [length: number, text?: string] | undefined;

/** A pool closes its idle connections whenever its timer says. */
const GOODBYES = ['X', '\x01'];

const readPostgres: Reader = (bytes, isFirst) => {
  if (bytes.length < 5) return undefined;
  // The start-up message has no letter before its length.
  if (isFirst) return [bytes.readInt32BE()];
  const length = 1 + bytes.readInt32BE(1);
  return [length, bytes.toString('latin1', 0, 1) + bytes.toString('latin1', 5, length)];
};

const readMysql: Reader = (bytes) => {
  if (bytes.length < 4) return undefined;
  const length = 4 + bytes.readUIntLE(0, 3);
  // A command is the first packet of its exchange. The others belong to signing in.
  return bytes[3] === 0 ? [length, bytes.toString('latin1', 4, length)] : [length];
};

/** Stands before a server on this machine, and adds each message of its clients to `messages`. */
export async function record(url: string, messages: string[]) {
  const address = new URL(url);
  const port = Number(address.port);
  const read = address.protocol === 'mysql:' ? readMysql : readPostgres;
  const server = createServer({ noDelay: true }, (client) => {
    const upstream = connect({ port, host: '127.0.0.1', noDelay: true });
    let [bytes, isFirst] = [Buffer.alloc(0), true];
    client.on('data', (chunk) => {
      bytes = Buffer.concat([bytes, chunk]);
      for (let next; (next = read(bytes, isFirst)) && next[0] <= bytes.length; isFirst = false) {
        if (next[1] && !GOODBYES.includes(next[1])) messages.push(next[1]);
        bytes = bytes.subarray(next[0]);
      }
    });
    client.on('error', () => upstream.destroy()).pipe(upstream);
    upstream.on('error', () => client.destroy()).pipe(client);
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  address.port = String((server.address() as AddressInfo).port);
  return { url: address.href, close: () => void server.close() };
}
