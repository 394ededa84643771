//! Undo chains, constant-time abort, and recovery.
//!
//! A [`Log`] holds the records of many transactions, interleaved. [`Log::rollback`] undoes one
//! chain through a [`Host`]. Its steps are here too: a [`Walk`] reads a chain, newest first, and
//! [`group_by_page`] and [`apply_page`] put its page images back.
//!
//! A log from [`Log::init_recoverable`] also knows which transactions are unfinished, and how far
//! the undo of each has got: see [`Log::begin`] and [`Log::find_unfinished`].
//!
//! A [`Tracker`] makes abort constant-time, over such a log or over the host's own: it remembers
//! which records are pending on each key, so that each key is undone when it is next touched.

mod hash;
mod host;
pub(crate) mod key_index;
mod log;
mod page;
pub(crate) mod pending;
mod queue;
pub(crate) mod record;
mod recovery;
mod ring;
mod rollback;
pub(crate) mod rules;
mod table;
mod tracker;
mod transactions;
mod walk;

pub use host::{Host, Progress, Stopped};
pub use log::{Log, Reader};
pub use page::{apply_page, group_by_page};
pub use record::{
    FIRST_HOST_KIND, KIND_PAGE_IMAGE, MAX_KEYS, MAX_PAYLOAD_BYTES, NewRecord, Record,
};
pub use tracker::{Abort, Batch, Savepoint, Summary, Tracker, Transaction};
pub use transactions::Chain;
pub use walk::Walk;
