import { LockConfigError } from '../../../base/errors.js';
import { messageOf } from '../../../base/text.js';

/** What the server may say that no retry will change, and the cure. */
const CONFIG_FAULTS: [RegExp, string][] = [
  [/^(WRONGPASS|NOAUTH|ERR invalid password)/, 'Check the user name and password.'],
  [
    /^NOPERM|can't (run|access)|ACL failure/,
    "Allow the user the commands, keys and channels in the store's docs.",
  ],
  [/DB index is out of range|SELECT is not allowed/, 'Check the database number.'],
  [
    /certificate/i,
    'Check the host name, or trust the CA with NODE_EXTRA_CA_CERTS or a client of your own.',
  ],
];

/** Whether the server lacks the command, or its operator has turned it off. */
export function isUnknownCommand(error: unknown): boolean {
  return /unknown|unsupported|not (supported|allowed|available)|disabled/i.test(messageOf(error));
}

export function classify(error: unknown): unknown {
  const message = messageOf(error);
  const cure = CONFIG_FAULTS.find(([pattern]) => pattern.test(message))?.[1];
  if (!cure || error instanceof LockConfigError) return error;
  return new LockConfigError(`Redis refused the lock store (${message}). ${cure}`);
}

/** Among the faults of several servers, one that has to be put right by hand. */
export function configFault(faults: readonly unknown[]): LockConfigError | undefined {
  return faults.find((fault) => fault instanceof LockConfigError);
}
