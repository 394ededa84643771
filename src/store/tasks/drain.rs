//! Draining: the undo that no one has asked for by key.

use crate::ErrorKind;
use crate::os::error::Result;
use crate::store::transactions::{ChainId, Family, Transactions, waits_for_host};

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

/// Applies the records that rescind undoes itself.
pub(crate) trait Drain {
    /// Undoes all of a transaction's records at or after `lowest`, waiting its turn if it must.
    fn undo(&self, xid: u64, lowest: u64) -> Result<()>;

    /// Goes on with a pass over an aborted transaction. A failed inverse is no error here: it stays
    /// pending, for `undo` to report.
    fn step(&self, xid: u64, budget_records: usize) -> Result<Progress>;

    /// Removes what ended transactions have left behind.
    fn sweep(&self) -> Result<()>;
}

/// Undoes up to `budget_records` of rescind's own records.
pub(crate) fn drain_step(
    transactions: &Transactions,
    piece: &impl Drain,
    budget_records: usize,
) -> Result<Progress> {
    let aborted = transactions.aborted(Family::Files, false)?;
    for &xid in &aborted {
        if piece.step(xid, budget_records)? != Progress::Busy {
            return Ok(Progress::More);
        }
    }
    if aborted.is_empty() { piece.sweep().map(|()| Progress::Finished) } else { Ok(Progress::Busy) }
}

/// Undoes all of rescind's own pending records, and tries again those that failed before.
pub(crate) fn drain(transactions: &Transactions, piece: &impl Drain) -> Result<()> {
    let mut first_failure = Ok(());
    for xid in transactions.aborted(Family::Files, true)? {
        match piece.undo(xid, 0) {
            Err(error) if error.kind() != ErrorKind::Unrestored => return Err(error),
            result => first_failure = first_failure.and(result),
        }
    }
    piece.sweep()?;
    first_failure
}

/// Returns once a transaction's records at or after `lowest` are undone, unless that is the host's
/// to do.
pub(crate) fn undo(
    transactions: &Transactions,
    piece: &impl Drain,
    xid: u64,
    lowest: u64,
) -> Result<()> {
    let is_pending =
        |family| transactions.head(ChainId { xid, family }).map(|head| head >= lowest.max(1));
    if is_pending(Family::Files)? {
        piece.undo(xid, lowest)?;
    }
    if is_pending(Family::Host)? { Err(waits_for_host()) } else { Ok(()) }
}
