//! Prepared transactions, replayed from memory.
