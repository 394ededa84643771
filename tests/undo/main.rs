//! The undo core, through its public interface.

mod host;
mod log;
mod recovery;
mod rollback;
mod tracker;
