//! Undo of the host's records: it pulls a batch, applies it, and confirms.

use std::boxed::Box;
use std::fmt;
use std::sync::Arc;
use std::vec::Vec;

use zerocopy::IntoBytes;

use super::engine::Engine;
use super::tasks::Task;
use super::transactions::{ChainId, Family, Lease, Leasing, Need, Reader, Stage};
use crate::ErrorKind;
use crate::os::error::{Error, Result};
use crate::os::memory;
use crate::undo::Record;

/// A batch stops growing at this size, whatever its budget.
const MOST_BYTES: usize = 4 << 20;

/// Which pending records to pull.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scope {
    /// Those that must be applied before this key is read or changed: to settle.
    Key(u64),
    /// Those of the aborted transaction with this xid.
    Transaction(u64),
    /// Those of any aborted transaction: to drain.
    Any,
}

/// Records of one transaction for the host to apply, in order.
///
/// Until the batch is confirmed or dropped, no one else gets that transaction's records. Dropping
/// it leaves them pending. After a crash a record may be offered again, newest first as before.
#[must_use]
pub struct Batch {
    /// These point into `bytes`.
    records: Vec<Record<'static>>,
    #[expect(dead_code, reason = "owns what `records` borrows")]
    bytes: Vec<u64>,
    /// The chain's head after them all, if they come from the head.
    head: Option<u64>,
    /// Boxed, so that a pull that finds nothing has little to move.
    lease: Box<Lease>,
    /// After the lease, which needs the store to be open.
    engine: Arc<Engine>,
}

impl Batch {
    /// The records, newest first. Never empty.
    pub fn records(&self) -> &[Record<'_>] {
        &self.records
    }

    /// Says that the first `applied` records are undone, as durably as the store is. The rest stay
    /// pending.
    ///
    /// # Errors
    /// `Argument` if the batch has fewer; `OutcomeUnknown` or `ReopenNeeded` after a failed sync.
    pub fn confirm(mut self, applied: usize) -> Result<()> {
        let records = self.records.get(..applied);
        for record in
            records.ok_or_else(|| Error::new(ErrorKind::Argument, "the batch has fewer records"))?
        {
            let at_head = self.head.is_some() || record.position() == self.lease.head();
            self.lease.settled(record, at_head);
        }
        if let Some(head) = self.head.filter(|_| applied == self.records.len()) {
            self.lease.lower_head(head);
        }
        self.lease.mark()
    }

    /// [`confirm`](Self::confirm), on the store's worker.
    pub fn confirm_async(self, applied: usize) -> Task<()> {
        self.engine.clone().queued(|queue| queue.submit(None, move || self.confirm(applied)))
    }

    fn gather(
        engine: &Arc<Engine>,
        lease: Lease,
        key: Option<u64>,
        lowest: u64,
        budget_records: usize,
    ) -> Result<Self> {
        let mut pending = lease.pending(key, lowest)?;
        let budget = budget_records.min(lease.most_records());
        let expected =
            if pending.head().is_some() { budget.min(lease.records() as usize) } else { 1 };
        let (mut bytes, mut starts) = (Vec::new(), Vec::with_capacity(expected));
        memory::grow(&mut bytes, 24 * expected)?;
        let mut reader = Reader::new(engine.transactions(), lease.xid());
        while let Some(position) =
            pending.position().filter(|_| starts.len() < budget && 8 * bytes.len() < MOST_BYTES)
        {
            let (start, before) = (bytes.len(), pending);
            let is_pending = reader.read(position, &mut bytes).and_then(|record| {
                if let (Some(key), None) = (key, pending.head()) {
                    reader.expect_key(&record, key)?;
                }
                lease.advance(&mut pending, &record)
            });
            match is_pending {
                Ok(true) => starts.push((start, position)),
                Ok(false) => bytes.truncate(start),
                Err(error) if starts.is_empty() => return Err(error),
                // The good records come first; the next pull reports the damage.
                Err(_) => {
                    pending = before;
                    break;
                }
            }
        }
        drop(reader);
        // SAFETY: each start is that of a checked record, in heap memory that the batch keeps
        // unchanged for as long as it keeps these, and lends only for as long as it lives.
        let view = |(start, position): (usize, u64)| unsafe {
            std::mem::transmute::<Record<'_>, Record<'static>>(Record::decode_checked(
                bytes[start..].as_bytes(),
                position,
            ))
        };
        let records = starts.into_iter().map(view).collect();
        let (head, lease) = (pending.head(), Box::new(lease));
        Ok(Self { records, bytes, head, lease, engine: engine.clone() })
    }

    /// The next records of one transaction: those on `key`, or else all at or after `lowest`.
    pub(super) fn pull(
        engine: &Arc<Engine>,
        xid: u64,
        key: Option<u64>,
        lowest: u64,
        budget_records: usize,
        waits: bool,
    ) -> Result<Option<Self>> {
        if budget_records == 0 {
            return Err(Error::new(ErrorKind::Argument, "the budget is 0"));
        }
        let (id, need) =
            (ChainId { xid, family: Family::Host }, key.map_or(Need::Drain, |_| Need::Key));
        let lease = match Lease::take(engine.transactions(), id, need, waits)? {
            Leasing::Held(lease) => lease,
            Leasing::Gone => return Ok(None),
            Leasing::Busy => {
                let cause = "an earlier batch of the transaction is unconfirmed";
                return Err(Error::new(ErrorKind::NotReady, cause));
            }
        };
        let batch = Self::gather(engine, lease, key, lowest, budget_records)?;
        // With none to apply, the head may still have passed settled records.
        if batch.records.is_empty() { batch.confirm(0).map(|()| None) } else { Ok(Some(batch)) }
    }

    #[inline(always)]
    pub(super) fn pull_in(
        engine: &Arc<Engine>,
        scope: Scope,
        budget_records: usize,
        waits: bool,
    ) -> Result<Option<Self>> {
        match scope {
            Scope::Key(key) => loop {
                let Some(xid) = engine.transactions().undoer(key, Family::Host)? else {
                    return Ok(None);
                };
                if let Some(batch) = Self::pull(engine, xid, Some(key), 0, budget_records, waits)? {
                    return Ok(Some(batch));
                }
            },
            Scope::Transaction(xid) => Self::pull_aborted(engine, xid, budget_records, waits),
            Scope::Any => Self::pull_any(engine, budget_records, waits),
        }
    }

    fn pull_aborted(
        engine: &Arc<Engine>,
        xid: u64,
        budget_records: usize,
        waits: bool,
    ) -> Result<Option<Self>> {
        let stage = engine.transactions().lock()?.table.check_on(xid)?;
        match stage {
            Stage::FREE => Ok(None),
            Stage::ABORTED => Self::pull(engine, xid, None, 0, budget_records, waits),
            _ => Err(Error::new(ErrorKind::State, "the transaction has not aborted")),
        }
    }

    /// Waits only once every aborted transaction has proved busy.
    fn pull_any(engine: &Arc<Engine>, budget_records: usize, waits: bool) -> Result<Option<Self>> {
        let mut busy = Vec::new();
        for xid in engine.transactions().aborted(Family::Host, true)? {
            match Self::pull(engine, xid, None, 0, budget_records, false) {
                Ok(None) => {}
                Err(error) if error.kind() == ErrorKind::NotReady => busy.push(xid),
                result => return result,
            }
        }
        let mut pulls =
            busy.into_iter().map(|xid| Self::pull(engine, xid, None, 0, budget_records, waits));
        pulls.find_map(Result::transpose).transpose()
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(&self.records).finish()
    }
}
