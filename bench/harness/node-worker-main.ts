// The process behind a NodeWorker.
import { writeFile } from 'node:fs/promises';
import { Session } from 'node:inspector/promises';
import type { Client, Library, Probe, Suite, Workload } from '../suite.js';
import { answer } from './child.js';
import { type Counters, openCounters } from './counters.js';
import { generateLoad } from './load.js';
import type { Request } from './node-worker.js';

// tsx turns them on, which would tax the peers that make an error for every busy key.
process.setSourceMapsEnabled(false);

const [suiteFile, name] = process.argv.slice(2);
const loading = import(suiteFile!) as Promise<{ default: Suite }>;

let row: { url: string; workload: Workload; client: Client };
let counters: Counters | undefined;
let saveProfile: (() => Promise<void>) | undefined;

answer(async (request: Request) => {
  const { contenders, rows } = (await loading).default;
  switch (request.type) {
    case 'probe':
      return (rows.find((probe) => probe.name === name) as Probe).measure(request.url);
    case 'open': {
      const library = contenders.find((contender) => contender.name === name) as Library;
      row = { ...request, client: await open(library, request.url, request.workload) };
      return undefined;
    }
    case 'run': {
      const { job } = request;
      counters ??= await openCounters(row.workload, row.url, job.counterFile);
      if (job.profile) saveProfile ??= await startProfile(job.profile);
      return generateLoad(row.client, counters, row.workload, job);
    }
    case 'close':
      await saveProfile?.();
      counters?.close();
      counters = saveProfile = undefined;
      await row.client.close();
      return undefined;
  }
});

/** Only this library has a controller of its own. Every other client is put behind a plain one. */
async function open(library: Library, url: string, workload: Workload): Promise<Client> {
  const client = await library.open(url, workload);
  if (workload.via !== 'http' || library.role === 'ours') return client;
  return (await import('../contenders/http.js')).behindHttp(client);
}

async function startProfile(file: string): Promise<() => Promise<void>> {
  const session = new Session();
  session.connect();
  await session.post('Profiler.enable');
  await session.post('Profiler.start');
  return async () => {
    const { profile } = await session.post('Profiler.stop');
    session.disconnect();
    await writeFile(file, JSON.stringify(profile));
  };
}
