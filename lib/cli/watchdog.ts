// A process of its own beside `run`, which stops the command if `run` is killed or frozen.
// Each line of its input has the command's process group and the time by which that must be dead.
import { createInterface } from 'node:readline';
import { machineTime, ProcessGroup } from './process-group.js';

let group: ProcessGroup | undefined;
let deadline: NodeJS.Timeout | undefined;

createInterface({ input: process.stdin })
  .on('line', (line) => {
    const [id, time] = line.split(' ').map(Number) as [number, number];
    group ??= new ProcessGroup(id);
    clearTimeout(deadline);
    deadline = setTimeout(() => group?.signal('SIGKILL'), Math.max(1, time - machineTime()));
  })
  // Only a `run` that died closes the input. Its ticket outlasts the deadline.
  .on('close', () => {
    group?.signal('SIGTERM');
    void group?.ended().then(() => clearTimeout(deadline));
  });
