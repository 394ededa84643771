//! File operations that roll back, on real files beneath a store's root.
//!
//! They are methods of [`Transaction`](crate::store::Transaction). Changes are made in place, so
//! other programs see them before commit: this is atomicity, not isolation.
//!
//! ```
//! use rescind::store::Options;
//!
//! # let root = tempfile::tempdir()?;
//! let store = rescind::open(&root, Options::default())?;
//! let mut transaction = store.begin()?;
//! transaction.mkdir("bin", 0o755)?;
//! transaction.create("bin/tool", b"#!/bin/sh\n", 0o755)?;
//! transaction.rollback(false)?; // returns at once
//!
//! store.settle("bin/tool")?;
//! assert!(!root.path().join("bin/tool").exists());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A path is relative to the root, or absolute and beneath it. Each operation behaves like the
//! system call of its name and fails with the same `errno`, as `ErrorKind::Io`. It may also fail
//! with `OutsideRoot`, `Conflict`, `Irreversible` (this user could not undo it) or `Unrestored`
//! (earlier undo on the path has failed). A failed operation changes nothing, and the transaction
//! goes on.

mod copies;
mod evidence;
mod hold;
mod inventory;
mod kept;
mod methods;
mod moved_in;
mod nested;
mod operations;
pub mod pages;
mod paths;
pub(crate) mod piece;
mod records;
mod root;
mod side_file;
mod stuck;
mod trees;
mod undo;
mod unsynced;
mod walk;

pub use kept::Kept;
pub use operations::operation::{DEFAULT_MODE, Operation};
pub use paths::resolve::MAX_PATH_BYTES;
pub use stuck::{Remedy, Stuck};
