//! Files of pages that rescind undoes itself.
//!
//! A paged file is an ordinary file beneath the root. [`Pages`] takes the place of `pread`, `pwrite`
//! and `ftruncate` on it, and keeps the order of log and data, so an engine needs no pull loop.
//!
//! ```
//! use rescind::pages::View;
//! use rescind::store::Options;
//!
//! # let root = tempfile::tempdir()?;
//! let store = rescind::open(&root, Options::default())?;
//! let pages = store.pages("table.db", 4096, None)?;
//!
//! let mut transaction = store.begin()?;
//! pages.write(&mut transaction, 0, &[1; 4096])?;
//! transaction.commit()?;
//!
//! let mut transaction = store.begin()?;
//! pages.write(&mut transaction, 0, &[2; 8192])?;
//! transaction.rollback(false)?; // returns at once
//!
//! let mut page = [0; 4096];
//! pages.read(View::Latest, 0, &mut page)?;
//! assert_eq!((page, pages.size_bytes(View::Latest)?), ([1; 4096], 4096));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Each page is a key, and so is the size. Two transactions may change different pages, and one at a
//! time may grow or shrink the file. A file operation on it needs all of them.

pub(super) mod aside;
mod changes;
pub(super) mod descriptor;
pub(super) mod duty;
mod file;
mod handle;
pub(super) mod held;
mod opening;
mod reading;
pub(super) mod record;
pub(super) mod session;
mod stakes;
pub(super) mod undo;
mod writing;

pub use handle::Pages;
pub use reading::View;
pub use record::{GUARD_BYTES, GUARD_MARK, Guard, MAX_PAGE_BYTES};
