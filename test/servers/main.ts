// npm run servers [-- NAME ...]: starts throwaway servers on loopback and prints their URLs.
import { PLAIN_STORES, TOPOLOGIES } from './topologies.js';

const names = process.argv.length > 2 ? process.argv.slice(2) : PLAIN_STORES;
if (!names.every((name) => Object.hasOwn(TOPOLOGIES, name))) {
  console.error(`Usage: npm run servers [-- ${Object.keys(TOPOLOGIES).join(' | ')} ...]`);
  process.exit(2);
}

// Exiting is what stops the servers and removes their files.
for (const signal of ['SIGINT', 'SIGTERM', 'SIGHUP']) process.on(signal, () => process.exit());

for (const name of names) {
  const { url } = await TOPOLOGIES[name]!();
  console.log(`${name.padEnd(10)} ${url}`);
}
console.log('Press Ctrl+C to stop them and delete their data.');
