import type { Client, CustomTypesConfig } from 'pg';
import { untraced } from '../../../base/untraced.js';

/** Whatever parsers the application has installed, the store reads the server's own text. */
const AS_TEXT = { getTypeParser: () => String } as CustomTypesConfig;

/** Each prepared statement takes some of the server's memory. */
const MOST_PREPARED = 64;

/** One connection to PostgreSQL, or to a pooler in front of it. */
export class PostgresClient {
  /** Whether the server's session is this connection's alone, so that state may be kept in it. */
  direct = false;
  /** The names of its prepared statements, by their text. */
  private readonly prepared = new Map<string, string>();

  constructor(
    private readonly client: Client,
    onEnd: () => void,
  ) {
    client.on('error', onEnd).on('end', onEnd);
  }

  /** Resolves to the value of `question`, a condition in SQL that shares the first round trip. */
  async connect(question = 'FALSE'): Promise<boolean> {
    await untraced(() => this.client.connect());
    // A pooler gives its clients process ids that it makes up.
    const [row] = await this.run<[string, string]>(`SELECT pg_backend_pid(), ${question}`);
    this.direct = Number(row?.[0]) === (this.client as { processID?: number }).processID;
    return row?.[1] === 't';
  }

  /** A statement that is `common` is planned only once, where the session allows that. */
  async run<Columns extends unknown[]>(
    text: string,
    values: unknown[] = [],
    common = false,
  ): Promise<Columns[]> {
    const name = common && this.direct ? this.nameFor(text) : undefined;
    const { rows } = await untraced(() =>
      this.client.query<Columns>({ text, values, name, rowMode: 'array', types: AS_TEXT }),
    );
    return rows;
  }

  async listen(channel: string, onMessage: (payload: string) => void): Promise<void> {
    this.client.on('notification', ({ payload = '' }) => onMessage(payload));
    await this.run(`LISTEN ${this.client.escapeIdentifier(channel)}`);
  }

  close(): void {
    // The goodbye keeps the server from logging a lost connection.
    void this.client.end();
    this.client.connection.stream.destroy();
  }

  private nameFor(text: string): string | undefined {
    const { prepared } = this;
    if (!prepared.has(text) && prepared.size < MOST_PREPARED)
      prepared.set(text, `s${prepared.size}`);
    return prepared.get(text);
  }
}
