import type { EventEmitter } from 'node:events';

type Methods = Record<string, (argument: any) => unknown>;
type Message = { id: number; method?: string; value: unknown };
type Port = EventEmitter & { send?(message: Message, done: () => void): unknown };

/** Serves `own` to the process at the other end, and returns a way to call that one's methods. */
export function channel<Other extends Methods>(port: Port, own: Methods) {
  const pending = new Map<number, (value: any) => void>();
  // The callback swallows the error of sending to a process that was killed.
  const send = (message: Message) => port.send!(message, () => {});
  let serial = 0;

  port.on('message', ({ id, method, value }: Message) => {
    if (method) {
      void Promise.resolve(own[method]!(value)).then((value) => send({ id, value }));
    } else {
      pending.get(id)!(value);
      pending.delete(id);
    }
  });
  return <Name extends keyof Other & string>(method: Name, ...[value]: Parameters<Other[Name]>) =>
    new Promise<Awaited<ReturnType<Other[Name]>>>((resolve) => {
      pending.set(++serial, resolve);
      send({ id: serial, method, value });
    });
}
