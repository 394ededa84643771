//! Undo chains and constant-time abort.
