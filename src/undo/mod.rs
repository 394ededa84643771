//! Undo chains and constant-time abort.
//!
//! A [`Log`] holds the records of many transactions, interleaved. A [`Walk`] reads one chain,
//! newest first, and [`group_by_page`] and [`apply_page`] put its page images back.
//!
//! A [`Tracker`] makes abort constant-time, over that log or over the host's own: it remembers
//! which records are pending on each key, so that each key is undone when it is next touched.

pub(crate) mod key_index;
mod log;
mod page;
pub(crate) mod pending;
pub(crate) mod record;
pub(crate) mod rules;
mod tracker;

pub use log::{Log, Walk};
pub use page::{apply_page, group_by_page};
pub use record::{
    FIRST_HOST_KIND, KIND_PAGE_IMAGE, MAX_KEYS, MAX_PAYLOAD_BYTES, NewRecord, Record,
};
pub use tracker::{Abort, Batch, Savepoint, Summary, Tracker, Transaction};
