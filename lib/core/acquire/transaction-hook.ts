export type { OpenTransaction, TransactionHook } from '../transactions/open-transaction.js';
