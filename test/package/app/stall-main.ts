import { report } from './stall.js';

void report(process.argv[2]).then((result) => console.log(JSON.stringify(result)));
