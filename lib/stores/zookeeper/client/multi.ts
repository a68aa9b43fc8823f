// Requests that carry several operations: a transaction, or reads that each succeed or fail alone.
import { Code, found, OpCode, type Operation, type OperationResult, refusal } from './protocol.js';
import type { Acl, Field, Reply } from './wire.js';

/** Each operation starts with its type, an end mark and an unused code. So does the end. */
const END = [-1, true, -1];

/** The driver's `Transaction` would turn version 0 into "any version". */
export function transactionFields(operations: readonly Operation[], acl: Acl): Field[] {
  const fields: Field[] = [];
  for (const operation of operations) {
    fields.push(operation.type, false, -1, operation.path);
    if ('data' in operation) fields.push(operation.data);
    if ('mode' in operation) fields.push(1, acl.perms, acl.scheme, acl.id, operation.mode);
    else fields.push(operation.version);
  }
  fields.push(...END);
  return fields;
}

export function readOutcome(reply: Reply, operations: readonly Operation[]): OperationResult {
  if (reply.code !== Code.ok) throw refusal(reply.code, operations[0]!.path);
  const { zxid } = reply;
  const paths: (string | undefined)[] = [];
  let time = 0;
  while (paths.length < operations.length) {
    const { type, code } = readResultHeader(reply);
    if (code !== Code.ok) return { code, failedAt: paths.length, zxid, time, paths: [] };
    paths.push(type === OpCode.create || type === OpCode.createWithStat ? reply.text() : undefined);
    if (type === OpCode.createWithStat || type === OpCode.setData) time = reply.stat().mtime;
  }
  return { code: Code.ok, failedAt: -1, zxid, time, paths };
}

/** The same read of each path, without a watch. */
export function readsFields(type: number, paths: readonly string[]): Field[] {
  const fields: Field[] = [];
  for (const path of paths) fields.push(type, false, -1, path, false);
  fields.push(...END);
  return fields;
}

export function readResults<Body>(
  reply: Reply,
  paths: readonly string[],
  readBody: (reply: Reply) => Body,
): (Body | undefined)[] {
  if (reply.code !== Code.ok) throw refusal(reply.code, paths[0]!);
  return paths.map((path) => {
    return found(readResultHeader(reply).code, path) ? readBody(reply) : undefined;
  });
}

function readResultHeader(reply: Reply): { type: number; code: number } {
  const type = reply.int();
  reply.skip(1);
  const code = reply.int();
  // An error repeats its code.
  if (type === OpCode.error) reply.int();
  return { type, code };
}
