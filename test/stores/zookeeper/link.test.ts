// The driver's defects, each provoked by a stand-in server that misbehaves on cue.
import { execFile } from 'node:child_process';
import { once } from 'node:events';
import { type AddressInfo, createServer, type Socket } from 'node:net';
import { promisify } from 'node:util';
import { expect, it, onTestFinished } from 'vitest';
import { LockConfigError } from '../../../lib/index.js';
import { ZooKeeperStore } from '../../../lib/stores/zookeeper/index.js';
import { check, Code, OpCode } from '../../../lib/stores/zookeeper/client/protocol.js';
import { openInstance } from '../../support/instance.js';
import { newLink, openLink, stall, urlOf } from './fixture.js';

function ints(...values: number[]) {
  const bytes = Buffer.alloc(values.length * 4);
  values.forEach((value, at) => bytes.writeInt32BE(value, at * 4));
  return bytes;
}

function frame(...parts: Buffer[]) {
  const body = Buffer.concat(parts);
  return Buffer.concat([ints(body.length), body]);
}

const string = (text: string) => frame(Buffer.from(text));
const reply = (xid: number, code = 0, ...body: Buffer[]) => frame(ints(xid, 0, 1, code), ...body);
const result = (type: number, code: number) =>
  Buffer.concat([ints(type), Buffer.of(0), ints(code)]);
const event = (path: string) => reply(-1, 0, ints(2, 3), string(path));

type Answer = (socket: Socket, xid: number, type: number) => unknown;

/** Accepts every session, and leaves the rest to `answer`. */
async function standIn(answer: Answer) {
  const sockets: Socket[] = [];
  const server = createServer({ noDelay: true }, (socket) => {
    sockets.push(socket);
    let bytes = Buffer.alloc(0);
    let greeted = false;
    socket.on('error', () => {});
    socket.on('data', (chunk: Buffer) => {
      bytes = Buffer.concat([bytes, chunk]);
      while (bytes.length >= 4 && bytes.length >= 4 + bytes.readInt32BE()) {
        if (greeted) answer(socket, bytes.readInt32BE(4), bytes.readInt32BE(8));
        else socket.write(frame(ints(0, bytes.readInt32BE(16), 0, 7, 16, 0, 0, 0, 0)));
        greeted = true;
        bytes = bytes.subarray(4 + bytes.readInt32BE());
      }
    });
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  onTestFinished(() => {
    for (const socket of sockets) socket.destroy();
    server.close();
  });
  return { port: (server.address() as AddressInfo).port, sockets };
}

/** Says yes to a transaction of up to two steps, and finds no node that it is asked to list. */
const agree: Answer = (socket, xid, type) => {
  const code = type === OpCode.multiRead ? Code.noNode : Code.ok;
  socket.write(reply(xid, code, result(OpCode.check, 0), result(OpCode.check, 0)));
};

it.each([
  [-125, /quotaExceeded/],
  [-999, /code -999/],
])('rejects on the error code %i, which the driver throws on, and goes on', async (code, text) => {
  const codes = [code, Code.noNode];
  const link = await openLink(await standIn((to, xid) => to.write(reply(xid, codes.shift()))));
  await expect(link.children('/a')).rejects.toThrow(text);
  expect(await link.children('/a')).toEqual([]);
});

it.each([
  ['a reply', (xid: number) => reply(xid, Code.sessionMoved)],
  ['a transaction', (xid: number) => reply(xid, 0, result(-1, Code.sessionMoved), ints(0))],
])('ends when %s says that the session has moved', async (_, moved) => {
  const link = await openLink(await standIn((to, xid) => to.write(moved(xid))));
  await expect(link.transact([check('/a')])).rejects.toThrow(/sessionMoved/);
  expect((await link.ended).message).toMatch(/sessionMoved/);
});

it.each([
  ['a frame that is too short', () => frame(ints(1)), /not ZooKeeper's protocol/],
  ['the answer to another request', (xid: number) => reply(xid + 1), /out of order/],
])('ends on %s, and fails what is under way', async (_, answer, cause) => {
  const link = await openLink(await standIn((to, xid) => to.write(answer(xid))));
  const outcomes = await Promise.allSettled([link.touch(), link.touch()]);
  const failure = { reason: { message: expect.stringMatching(cause) } };
  expect(outcomes).toMatchObject([failure, failure]);
  await expect(link.touch()).rejects.toThrow(cause);
});

it('rejects a reply that ends in the middle of a name', async () => {
  const cut = (xid: number) =>
    reply(xid, 0, result(OpCode.getChildren, 0), ints(1, 20), Buffer.from('short'));
  const link = await openLink(await standIn((to, xid) => to.write(cut(xid))));
  await expect(link.children('/a')).rejects.toThrow(/ends too soon/);
});

it('starts clean after a disconnect in the middle of a frame', async () => {
  const server = await standIn((socket, xid, type) => {
    if (socket === server.sockets[0]) socket.end(reply(xid).subarray(0, 9));
    else agree(socket, xid, type);
  });
  const locker = await openInstance(new ZooKeeperStore({ url: urlOf(server) }));
  await expect.poll(() => locker.ping().then(() => server.sockets.length)).toBe(2);
});

// A server matches commits to requests by these numbers, and a commit may outlast its connection.
it('never numbers two requests of one session alike, whatever their connections', async () => {
  const numbers: number[] = [];
  const server = await standIn((socket, xid, type) => {
    numbers.push(xid);
    agree(socket, xid, type);
  });
  const locker = await openInstance(new ZooKeeperStore({ url: urlOf(server) }));
  server.sockets[0].destroy();
  await expect.poll(() => locker.ping().then(() => server.sockets.length)).toBeGreaterThan(1);
  expect(numbers).toEqual([...new Set(numbers)]);
});

it('reads frames however they are split: 100,000 in a burst, or one of 10 MB', async () => {
  const names = Array.from({ length: 100_000 }, (_, index) => `${index}`.padEnd(100, 'x'));
  const server = await standIn((socket, xid) => {
    socket.write(Buffer.concat(names.map(() => event('/a'))));
    const list = Buffer.concat(names.map(string));
    socket.write(
      reply(xid, 0, result(OpCode.getChildren, 0), ints(names.length), list, Buffer.alloc(68)),
    );
  });
  let events = 0;
  const link = await openLink(server, { onChange: () => events++ });
  expect((await link.children('/')).join()).toBe(names.join());
  expect(events).toBe(100_000);
});

it('notices a server that has gone silent', async () => {
  const link = await openLink(await standIn(() => {}), { sessionTimeout: 2500 });
  await expect(link.touch()).rejects.toThrow(/does not answer/);
});

it('does not blame the server for a stall of its own', async () => {
  const link = await openLink(await standIn(agree), { sessionTimeout: 2500 });
  const answer = link.touch();
  stall(700);
  await expect(answer).resolves.toBeUndefined();
});

it('keeps beating, through the quorum too, while events pour in', async () => {
  const types: number[] = [];
  const server = await standIn((socket, xid, type) => {
    types.push(type);
    agree(socket, xid, type);
  });
  await openInstance(new ZooKeeperStore({ url: urlOf(server) }), { ttl: 1000 });
  const events = setInterval(() => server.sockets.at(-1)!.write(event('/a')), 5);
  onTestFinished(() => clearInterval(events));
  types.length = 0;
  await expect.poll(() => types).toEqual(expect.arrayContaining([OpCode.exists, OpCode.multi]));
});

it('goes on past 2^31 requests', async () => {
  const link = await openLink(await standIn(agree));
  (link as any).manager.xid = 2 ** 31 - 1;
  await expect(Promise.all([link.touch(), link.touch()])).resolves.toHaveLength(2);
});

it('can be ended in the tick in which it was made', async () => {
  const link = await newLink(await standIn(agree));
  link.destroy(new Error('not needed'));
  await expect(link.opened).rejects.toThrow('not needed');
});

it.each([
  ['is too old', (xid: number) => reply(xid, Code.unimplemented), /3\.6 or later/],
  ['refuses the credentials', (xid: number) => reply(xid, Code.authFailed), /authenticate/],
  [
    'has zxids too large for tokens',
    (xid: number) => frame(ints(xid, 2 ** 21, 1, 0), result(OpCode.check, 0)),
    /too large/,
  ],
])('fails start-up when the server %s', async (_, answer, cause) => {
  const url = urlOf(await standIn((to, xid) => to.write(answer(xid)))).replace('//', '//a:b@');
  const opening = openInstance(new ZooKeeperStore({ url }));
  await expect(opening).rejects.toThrow(LockConfigError);
  await expect(opening).rejects.toThrow(cause);
});

it('lets the process exit when it is closed at once, unanswered, or on a silent link', async () => {
  const silent = await standIn(() => {});
  const fading = await standIn(
    (to, xid, type) => type !== OpCode.closeSession && agree(to, xid, type),
  );
  const source = new URL('../../../lib/stores/zookeeper/index.ts', import.meta.url);
  const script = `
    const { ZooKeeperStore } = await import(${JSON.stringify(source)});
    const open = (url) =>
      new ZooKeeperStore({ url }).connect({ namespace: 'n', ttl: 600_000, timeout: 600_000 });
    await (await open('${urlOf(silent)}')).close();
    const [unanswered, live] = [await open('${urlOf(silent)}'), await open('${urlOf(fading)}')];
    await live.ping();
    await Promise.all([unanswered.close(), live.close()]);
    console.log('closed');`;
  const args = ['--import', 'tsx', '--input-type=module', '--eval', script];
  const output = await promisify(execFile)(process.execPath, args, { timeout: 20_000 });
  expect(output).toEqual({ stdout: 'closed\n', stderr: '' });
});
