// npx tsx scripts/import-time.ts FOLDER PACKAGE: the CPU time to import a package that is installed
// in an application's folder. The folder also needs Nest and ioredis.
import { execFileSync } from 'node:child_process';
import { median } from 'simple-statistics';

const RUNS = 5;
/** An application loads these anyway. redis-semaphore imports the driver, and we do on connecting. */
const NEST_AND_DRIVER = ['@nestjs/common', '@nestjs/core', 'ioredis'];

const [folder, name] = process.argv.slice(2);
if (!folder || !name) throw new RangeError('Give a folder, and a package that is installed in it.');

function milliseconds(loadedFirst: string[]): number {
  const program = `
    for (const name of ${JSON.stringify(loadedFirst)}) await import(name);
    gc();
    const before = process.cpuUsage();
    await import(${JSON.stringify(name)});
    const { user, system } = process.cpuUsage(before);
    process.stdout.write(String((user + system) / 1000));`;
  // On one thread, so that V8's background work for the earlier imports is not counted.
  const flags = ['--single-threaded', '--expose-gc', '--input-type=module', '--eval', program];
  const run = (): number => Number(execFileSync(process.execPath, flags, { cwd: folder }));
  return Math.round(median(Array.from({ length: RUNS }, run)));
}

console.log(`${milliseconds(NEST_AND_DRIVER)} ms after Nest, ${milliseconds([])} ms alone`);
