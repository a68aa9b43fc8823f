import { execFile } from 'node:child_process';

/** Runs the built demo with a small sale, and reads its table. */
export function runDemo(...args: string[]) {
  return new Promise<
    { status: unknown; stderr: string } & Record<
      'locked' | 'batched' | 'carts' | 'unlocked',
      number[]
    >
  >((resolve) => {
    const command = ['build/sample-app/demo/main.js', '--buyers', '200', ...args];
    execFile(
      process.execPath,
      command,
      { env: { ...process.env, FORCE_COLOR: '0' } },
      (error, stdout, stderr) => {
        const row = (name: string) =>
          (new RegExp(`${name}.*`).exec(stdout)?.[0].match(/\d+/g) ?? []).map(Number);
        const status = error ? (error.code ?? error.signal) : 0;
        resolve({
          status,
          stderr,
          locked: row('with @Locked '),
          batched: row('with @LockedBatch'),
          carts: row('in batched carts'),
          unlocked: row('without the lock'),
        });
      },
    );
  });
}
