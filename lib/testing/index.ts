export { type StoreContractOptions, testStoreContract } from './store-contract.js';
export { LockTestingModule, TestLocks, useTestLocks } from './test-locks.js';
