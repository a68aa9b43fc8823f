type Runner = <T>(work: () => T) => T;

let runner: Runner = (work) => work();

/** Calls a driver. A request serves many callers at once, so it belongs in no caller's trace. */
export const untraced: Runner = (work) => runner(work);

/** For the whole process, as a tracer patches a driver for the whole process. */
export function suppressTracingWith(suppress: Runner): void {
  runner = suppress;
}
