// Types that users cannot import by name, but rely on. A report leaves these out, unless it
// is told to include every type that is mentioned, which would be most of the internals.
export type { LockerOptions } from '../../build/types/core/options.js';
export type { HttpOptions } from '../../build/types/nest/transports/http.js';
export type { ExclusiveOptions } from '../../build/types/patterns/options.js';
export type { SafetyOptions } from '../../build/types/stores/shared-options.js';
export type { SqlStore } from '../../build/types/stores/sql/sql-store.js';
export type { TypeOrmDataSource } from '../../build/types/stores/sql/settings/data-source.js';
export type {
  BusyMode,
  BusyResult,
  OptionsSource,
} from '../../build/types/nest/decorators/options.js';
export type { KeySource } from '../../build/types/nest/keys/method-keys.js';
