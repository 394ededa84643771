//! The seam for records that rescind undoes itself. The `files` piece fills it.

use std::any::Any;
use std::sync::Arc;

use super::engine::Engine;
use super::error::Result;

/// Kinds from this one up to the host's belong to the `Files` family.
pub(crate) const FIRST_BUILTIN_KIND: u16 = 16;

/// How a stretch of undoing ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Progress {
    /// The pass is over.
    Finished,
    /// The budget is spent.
    More,
    /// Someone else is undoing the chain, or wants to.
    Busy,
}

pub(crate) trait Builtin: Any + Send + Sync {
    /// Adds its own files to a new store, whose directory is then synced.
    fn created(&self, engine: &Engine) -> Result<()>;

    /// Undoes all of a transaction's records at or after `lowest`, waiting its turn if it must.
    fn undo(&self, engine: &Arc<Engine>, xid: u64, lowest: u64) -> Result<()>;

    /// Goes on with a pass over an aborted transaction. A failed inverse is no error here: it stays
    /// pending, for `undo` to report.
    fn step(&self, engine: &Arc<Engine>, xid: u64, budget_records: usize) -> Result<Progress>;

    /// Removes what a transaction kept for its undo, once its end is durable.
    fn ended(&self, engine: &Engine, xid: u64);

    /// The transactions that have left something for `ended` to remove.
    fn leftovers(&self, engine: &Engine) -> Result<std::vec::Vec<u64>>;

    /// A record of this family, for people: what it undoes, and the path concerned.
    fn describe(
        &self,
        record: &crate::undo::Record<'_>,
    ) -> Result<(&'static str, std::vec::Vec<u8>)>;
}
