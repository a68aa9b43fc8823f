// Installs the servers that the tests start, or says which are missing.
import { execFileSync, spawnSync } from 'node:child_process';
import { existsSync } from 'node:fs';

const searchPath = `${process.env.PATH}:/usr/sbin`;
const onPath = (command: string): boolean =>
  searchPath.split(':').some((directory) => existsSync(`${directory}/${command}`));

/** Debian's package names, and whether each is there. */
const packages = {
  'redis-server': onPath('redis-server'),
  openssl: onPath('openssl'),
  'default-jdk-headless': onPath('javac'),
  zookeeper: existsSync('/usr/share/java/zookeeper.jar'),
  'libcurator-recipes-java': existsSync('/usr/share/java/curator-recipes.jar'),
  'mariadb-server': onPath('mariadbd'),
  postgresql: onPath('pg_ctlcluster') || onPath('postgres'),
  pgbouncer: onPath('pgbouncer'),
};

const missing = Object.entries(packages).flatMap(([name, present]) => (present ? [] : name));

if (missing.length > 0) {
  if (spawnSync('apt-get', ['--version']).status !== 0) {
    console.error(`The tests start real servers. Please install: ${missing.join(', ')}.`);
    process.exit(1);
  }
  console.log(`The tests start real servers. Installing with apt-get: ${missing.join(', ')}.`);
  const [command, ...prefix] = [
    ...(process.getuid?.() === 0 ? [] : ['sudo']),
    'env',
    'DEBIAN_FRONTEND=noninteractive',
    'apt-get',
  ];
  for (const args of [['update'], ['install', '-y', '--no-install-recommends', ...missing]]) {
    execFileSync(command, [...prefix, '-qq', ...args], { stdio: 'inherit' });
  }
}
