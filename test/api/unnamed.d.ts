// Types that users cannot import by name, but rely on. A report leaves these out, unless it
// is told to include every type that is mentioned, which would be most of the internals.
export type { LockerOptions } from '../../dist/esm/core/options.js';
export type { HttpOptions } from '../../dist/esm/nest/transports/http.js';
export type { ExclusiveOptions } from '../../dist/esm/patterns/options.js';
export type { SafetyOptions } from '../../dist/esm/stores/shared-options.js';
export type { SqlStore } from '../../dist/esm/stores/sql/sql-store.js';
export type { TypeOrmDataSource } from '../../dist/esm/stores/sql/settings/data-source.js';
export type {
  BusyMode,
  BusyResult,
  OptionsSource,
} from '../../dist/esm/nest/decorators/options.js';
export type { KeySource } from '../../dist/esm/nest/keys/method-keys.js';
