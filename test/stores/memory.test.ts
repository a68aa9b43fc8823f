import { describe } from 'vitest';
import { MemoryStore } from '../../lib/stores/memory/memory.store.js';
import { storeSuite } from '../support/store-suite.js';

describe('MemoryStore', () => storeSuite(() => new MemoryStore()));
