// node die-holding.mjs ENTRY OPTIONS KEY: takes the key with that build, and exits without a release.
import 'reflect-metadata';
import { pathToFileURL } from 'node:url';
import { NestFactory } from '@nestjs/core';

const [entry, options, key] = process.argv.slice(2);
const { DistributedLockModule, LockService } = await import(pathToFileURL(entry).href);
const root = DistributedLockModule.forRoot(JSON.parse(options));
const app = await NestFactory.createApplicationContext(root, { logger: false });
const locks = app.get(LockService);
await locks.withLock('set-up', () => {});

const askedAt = Date.now();
const token = String((await locks.acquire(key)).fencingToken);
process.stdout.write(JSON.stringify({ askedAt, token }), () => process.exit());
