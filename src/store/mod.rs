//! Undo and two-phase commit, made durable, for any number of threads and processes.
//!
//! [`open`](crate::open) gives a [`Store`]. A [`Transaction`] logs how to undo each change before
//! the change is made. Rollback and recovery then take constant time: each key is undone when it is
//! next touched, and a drain undoes the rest.
//!
//! Rescind undoes [file operations](crate::files) itself. Pages and other records are the host's:
//!
//! ```
//! use rescind::store::{Options, Scope};
//! use rescind::undo::{NewRecord, apply_page};
//!
//! # let root = tempfile::tempdir()?;
//! let store = rescind::open(&root, Options::default())?;
//! let mut page = *b"old";
//!
//! let mut transaction = store.begin()?;
//! let position = transaction.append(NewRecord::page_image(&7, 0, &page))?;
//! store.flush(position)?;
//! page = *b"new";
//! transaction.rollback(false)?;
//!
//! // Before page 7 is next read or changed:
//! while let Some(batch) = store.pull(Scope::Key(7), 1)? {
//!     apply_page(batch.records(), &mut page)?;
//!     batch.confirm(1)?; // once the page is durable
//! }
//! assert_eq!(&page, b"old");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod batch;
mod engine;
pub(crate) mod face;
pub(crate) mod handle;
mod inspect;
mod log;
mod recovery;
mod tasks;
mod transaction;
mod transactions;

pub use batch::{Batch, Scope};
pub use handle::Store;
pub use inspect::{Counters, Described, Details, Phase, Unfinished};
#[cfg(feature = "unstable-disk")]
#[doc(hidden)]
pub use log::Geometry;
pub use log::MAX_TRANSACTIONS;
pub use recovery::{Access, Durability, Options, Recovery};
pub use tasks::Task;
pub use transaction::{Savepoint, Transaction};
pub use transactions::MAX_LABEL_BYTES;

#[cfg(feature = "unstable-disk")]
#[doc(hidden)]
pub use crate::os::disk;
pub use crate::os::error::{Error, Result};
pub use crate::os::patience::set_interrupt;
pub use crate::os::presence::MAX_PROCESSES;
