// npm run build: writes dist/esm and dist/cjs, or only the formats that are named as arguments.
import { rmSync } from 'node:fs';
import { bundleCode } from './code.js';
import { bundleDeclarations, emitDeclarations } from './declarations.js';
import { FORMATS } from './layout.js';

const named = process.argv.slice(2);
const unknown = named.find((name) => !FORMATS.some((format) => format === name));
if (unknown) throw new RangeError(`"${unknown}" is no format. Use ${FORMATS.join(' or ')}.`);
const formats = FORMATS.filter((format) => named.length === 0 || named.includes(format));

// The slow step comes first, so that dist is missing only for a moment.
emitDeclarations();
for (const format of formats) rmSync(`dist/${format}`, { recursive: true, force: true });
await bundleCode(formats);
await bundleDeclarations(formats);
