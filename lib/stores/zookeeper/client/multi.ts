// Requests that carry several operations: a transaction, or reads that each succeed or fail alone.
import { Code, OpCode, type Operation, type OperationResult, refusal } from './protocol.js';
import type { Acl, Field, Reply, ZNode } from './wire.js';

/** Each operation starts with its type, an end mark and an unused code. So does the end. */
const END = [-1, true, -1];
/** So many of the longest paths fit in one request of 1 MiB. */
const READS_PER_REQUEST = 250;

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
    if (type === OpCode.createWithStat || type === OpCode.setData) time = reply.mtime();
  }
  return { code: Code.ok, failedAt: -1, zxid, time, paths };
}

interface Read {
  readonly type: number;
  readonly path: string;
  readonly resolve: (body: string[] | ZNode | undefined) => void;
  readonly reject: (error: unknown) => void;
}

/** Joins the reads that follow each other into one request, which costs both ends far less. */
export class ReadBatch {
  private reads: Read[] = [];

  constructor(private readonly request: (type: number, fields: Field[]) => Promise<Reply>) {}

  get empty(): boolean {
    return this.reads.length === 0;
  }

  /** Resolves to the node's children or to the node, by the type, or to nothing if it is missing. */
  add(type: number, path: string): Promise<string[] | ZNode | undefined> {
    if (this.reads.length === READS_PER_REQUEST) this.send();
    return new Promise((resolve, reject) => this.reads.push({ type, path, resolve, reject }));
  }

  send(): void {
    const { reads } = this;
    if (reads.length === 0) return;
    this.reads = [];
    const fields: Field[] = [];
    for (const { type, path } of reads) fields.push(type, false, -1, path, false);
    fields.push(...END);
    this.request(OpCode.multiRead, fields)
      .then((reply) => {
        for (const { type, path, resolve, reject } of reads) {
          const code = reply.code || readResultHeader(reply).code;
          if (code === Code.ok) resolve(type === OpCode.getData ? reply.node() : reply.texts());
          else if (code === Code.noNode) resolve(undefined);
          else reject(refusal(code, path));
        }
      })
      .catch((error: unknown) => reads.forEach((read) => read.reject(error)));
  }
}

function readResultHeader(reply: Reply): { type: number; code: number } {
  const type = reply.int();
  reply.skip(1);
  const code = reply.int();
  // An error repeats its code.
  if (type === OpCode.error) reply.int();
  return { type, code };
}
