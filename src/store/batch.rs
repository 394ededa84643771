//! Undo of the host's records: it pulls a batch, applies it, and confirms.

use std::fmt;
use std::sync::Arc;
use std::vec::Vec;

use zerocopy::IntoBytes;

use super::engine::Engine;
use super::error::{Error, Result};
use super::lease::{Lease, Leasing};
use super::log::Reader;
use super::shared::{ABORTED, Family};
use super::worker::Task;
use crate::ErrorKind;
use crate::undo::Record;
use crate::undo::key_index::Hit;
use crate::undo::pending::Pending;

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
    lease: Lease,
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
            let at_head = self.head.is_some() || record.position() == self.lease.chain.head;
            self.lease.settled(record, at_head);
        }
        if let Some(head) = self.head.filter(|_| applied == self.records.len()) {
            self.lease.chain.head = head;
        }
        self.lease.mark()
    }

    /// [`confirm`](Self::confirm), on the store's worker.
    pub fn confirm_async(self, applied: usize) -> Task<()> {
        self.lease.engine.clone().submit(move || self.confirm(applied))
    }

    fn gather(lease: Lease, mut pending: Pending, budget_records: usize) -> Result<Self> {
        let budget = budget_records.min(lease.most_records());
        let expected = budget.min(lease.chain.records as usize).min(if pending.head().is_some() {
            budget
        } else {
            1
        });
        let (mut bytes, mut starts) =
            (Vec::with_capacity(24 * expected), Vec::with_capacity(expected));
        let mut reader = Reader::new(&lease.engine, lease.xid);
        while let Some(position) =
            pending.position().filter(|_| starts.len() < budget && 8 * bytes.len() < MOST_BYTES)
        {
            let (start, before) = (bytes.len(), pending);
            match reader
                .read(position, &mut bytes)
                .and_then(|record| lease.advance(&mut pending, &record))
            {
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
        Ok(Self { records, bytes, head: pending.head(), lease })
    }

    /// The next records of one transaction: those on `key`, or else all at or after `lowest`.
    pub(super) fn pull(
        engine: &Arc<Engine>,
        xid: u64,
        key: Option<u64>,
        lowest: u64,
        budget_records: usize,
    ) -> Result<Option<Self>> {
        if budget_records == 0 {
            return Err(Error::new(ErrorKind::Argument, "the budget is 0"));
        }
        let lease = match Lease::take(engine, xid, Family::Host)? {
            Leasing::Held(lease) => lease,
            Leasing::Gone => return Ok(None),
            Leasing::Busy => {
                return Err(Error::new(
                    ErrorKind::NotReady,
                    "an earlier batch of the transaction is unconfirmed",
                ));
            }
        };
        let chain = lease.chain_index();
        let pending = match key {
            Some(key) => Pending::on_key(Hit { chain, position: lease.newest(key)? }),
            None => Pending::in_chain(chain, lease.chain.head, lowest),
        };
        let batch = Self::gather(lease, pending, budget_records)?;
        // With none to apply, the head may still have passed settled records.
        if batch.records.is_empty() { batch.confirm(0).map(|()| None) } else { Ok(Some(batch)) }
    }

    pub(super) fn pull_in(
        engine: &Arc<Engine>,
        scope: Scope,
        budget_records: usize,
    ) -> Result<Option<Self>> {
        match scope {
            Scope::Key(key) => loop {
                let Some(owner) = engine.owner(key, Family::Host)?.filter(|owner| owner.is_aborted)
                else {
                    return Ok(None);
                };
                if let Some(batch) = Self::pull(engine, owner.xid, Some(key), 0, budget_records)? {
                    return Ok(Some(batch));
                }
            },
            Scope::Transaction(xid) => {
                let mut locked = engine.lock()?;
                let Some(owner) = locked.slot(xid).map(|slot| slot.owner) else { return Ok(None) };
                locked.check_on(owner)?;
                if locked.slot(xid).is_some_and(|slot| slot.phase != ABORTED) {
                    return Err(Error::new(ErrorKind::State, "the transaction has not aborted"));
                }
                drop(locked);
                Self::pull(engine, xid, None, 0, budget_records)
            }
            Scope::Any => {
                let mut busy = Ok(None);
                for xid in engine.aborted(Family::Host, true)? {
                    match Self::pull(engine, xid, None, 0, budget_records) {
                        Ok(None) => {}
                        Err(error) if error.kind() == ErrorKind::NotReady => busy = Err(error),
                        result => return result,
                    }
                }
                busy
            }
        }
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(&self.records).finish()
    }
}
