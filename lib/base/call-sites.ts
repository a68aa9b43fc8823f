/** Up to `most` frames of the stack, from its own on. There are none where `Error` is frozen. */
export function callSites(most: number): NodeJS.CallSite[] {
  // oxlint-disable-next-line typescript/unbound-method -- It is only put back.
  const { prepareStackTrace, stackTraceLimit } = Error;
  try {
    Reflect.set(Error, 'stackTraceLimit', most);
    Reflect.set(Error, 'prepareStackTrace', (_: Error, sites: NodeJS.CallSite[]) => sites);
    const sites: unknown = new Error().stack;
    return Array.isArray(sites) ? (sites as NodeJS.CallSite[]) : [];
  } finally {
    Reflect.set(Error, 'prepareStackTrace', prepareStackTrace);
    Reflect.set(Error, 'stackTraceLimit', stackTraceLimit);
  }
}
