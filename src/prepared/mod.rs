//! Prepared transactions, replayed from memory.
//!
//! A [`Table`] finds each open prepared transaction by xid or by GID in constant time, and says
//! where its state lies in the host's log. Replay only adds and removes entries. State is written
//! anywhere else only for an entry that outlives a [`Checkpoint`], and [`spill`] is a file format
//! for it.
//!
//! ```
//! use rescind::prepared::{Entry, Stage, Table};
//! use rescind::{Line, Region};
//!
//! let mut memory = vec![Line::ZERO; Line::count(Table::size(100)?)];
//! let mut table = Table::init(Region::new(&mut memory), 100, 0x5EED)?;
//! table.add(Entry::new(7, b"order-17", 4096, 4300))?;
//! table.add(Entry::new(8, b"order-18", 4300, 4500))?;
//!
//! let mut checkpoint = table.checkpoint_begin(4400)?;
//! while let Some(entry) = table.checkpoint_next(&mut checkpoint)? {
//!     assert_eq!(entry.xid, 7); // write its state here, and sync once after the loop
//! }
//! table.checkpoint_confirm(checkpoint)?;
//!
//! assert_eq!(table.summarize()?.to_string(), "2 prepared transactions: 1 spilled, 1 in the log");
//! assert_eq!(table.remove(7)?.stage, Stage::Spilled);
//! # Ok::<(), rescind::Error>(())
//! ```

mod checkpoint;
mod entry;
mod memory;
pub mod spill;
mod summary;
mod table;

pub use checkpoint::Checkpoint;
pub use entry::{Entry, MAX_GID_BYTES, Stage};
pub use memory::{MAX_CAPACITY, Table};
pub use summary::Summary;
