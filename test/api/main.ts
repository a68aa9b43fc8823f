// Compares the built package's public API with the reports in this folder. `--update` rewrites them.
import { mkdirSync, readFileSync } from 'node:fs';
import { basename, resolve } from 'node:path';
import {
  CompilerState,
  Extractor,
  ExtractorConfig,
  ExtractorLogLevel,
} from '@microsoft/api-extractor';

const update = process.argv.includes('--update');
const reportTempFolder = resolve('build/api');
const { exports } = JSON.parse(readFileSync('package.json', 'utf8')) as {
  exports: Record<string, string | { import: string }>;
};

const configs = Object.entries(exports).flatMap(([path, target]) => {
  if (typeof target === 'string') return [];
  // The build's declarations before they are joined, which is where unnamed.d.ts finds its types.
  const declarations = target.import.replace('dist/esm', 'build/types').replace(/js$/, 'd.ts');
  return configFor(path === '.' ? 'index' : basename(path), declarations);
});
configs.push(configFor('unnamed', 'test/api/unnamed.d.ts'));
const entryPoints = configs.map(({ mainEntryPointFilePath }) => mainEntryPointFilePath);
// One program for all of them, as loading the types takes most of the time.
const compilerState = CompilerState.create(configs[0], { additionalEntryPoints: entryPoints });

mkdirSync(reportTempFolder, { recursive: true });
const results = configs.map((config) =>
  Extractor.invoke(config, {
    compilerState,
    localBuild: update,
    printApiReportDiff: !update,
    messageCallback(message) {
      // It would name its compiler's version for each entry point.
      message.handled = /preamble|compiler-version/.test(message.messageId);
    },
  }),
);
if (!results.every(({ succeeded }) => succeeded)) {
  console.error(
    'The public API differs from its reports. If that is meant, run: npm run api:update',
  );
  process.exitCode = 1;
}

function configFor(name: string, declarations: string): ExtractorConfig {
  return ExtractorConfig.prepare({
    configObjectFullPath: undefined,
    packageJsonFullPath: resolve('package.json'),
    configObject: {
      projectFolder: resolve(),
      mainEntryPointFilePath: resolve(declarations),
      compiler: { overrideTsconfig: { extends: './tsconfig.json', include: [], files: [] } },
      newlineKind: 'lf',
      apiReport: {
        enabled: true,
        reportFileName: name,
        reportFolder: import.meta.dirname,
        reportTempFolder,
      },
      messages: {
        compilerMessageReporting: { default: { logLevel: ExtractorLogLevel.Error } },
        extractorMessageReporting: { default: { logLevel: ExtractorLogLevel.None } },
        tsdocMessageReporting: { default: { logLevel: ExtractorLogLevel.None } },
      },
    },
  });
}
