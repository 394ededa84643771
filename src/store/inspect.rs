//! Looking at a store: its counters, its transactions, a chain, and a check of all that it holds.

use std::time::{Duration, SystemTime};
use std::vec::Vec;

use zerocopy::IntoBytes;

use super::face::{Holder, Piece};
use super::handle::Store;
use super::log::stride_of;
use super::transactions::{ChainId, Family, Reader, Stage, Transactions};
use crate::ErrorKind;
use crate::os::error::{Error, Result};
use crate::undo::{KIND_PAGE_IMAGE, Record};

/// Counts for all of a store's processes, since the first of them opened it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Records of aborted transactions that are not yet undone.
    pub pending_records: u64,
    /// Records undone.
    pub applied_records: u64,
    /// Records never written, because an older one made them pointless.
    pub skipped_records: u64,
    /// Records read back from the log.
    pub read_records: u64,
    /// Bytes appended to the log.
    pub appended_bytes: u64,
    /// The log's present size on disk, free segments included.
    pub log_bytes: u64,
    /// Syncs of any file.
    pub syncs: u64,
}

/// Where an unfinished transaction stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Phase {
    /// A live process is working in it.
    Open,
    /// It waits for a decision.
    Prepared,
    /// It waits to be undone.
    Aborted,
}

/// A transaction that has not committed, or is not yet undone.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Unfinished {
    /// Its number.
    pub xid: u64,
    /// Where it stands.
    pub phase: Phase,
    /// The records that undoing it would apply.
    pub records: u64,
    /// Its global identifier, while it is prepared.
    pub gid: Option<Vec<u8>>,
    /// The drain has been through it, and an inverse failed. [`Store::stuck`] says why.
    pub is_stuck: bool,
}

/// Whose an unfinished transaction is, and what it holds.
///
/// Once its process has left it, that is known only if it had a label, or began with a file operation.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Details {
    /// The program that began it, as `ps` names it.
    pub program: Option<Vec<u8>>,
    /// That program's process, in its own PID namespace.
    pub process: Option<u32>,
    /// What [`set_label`](super::Transaction::set_label) was given.
    pub label: Option<Vec<u8>>,
    /// When it began.
    pub began: Option<SystemTime>,
    /// The disk that its removed, replaced and staged files take, apart from the log.
    pub held_bytes: u64,
    /// The log that cannot be reused until it ends: every segment in which it has a record.
    pub log_bytes: u64,
}

/// One record of a chain, for people to read.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Described<'a> {
    /// The record itself.
    pub record: Record<'a>,
    /// A word or two for what it undoes.
    pub what: &'static str,
    /// For a file operation, its path from the root.
    pub path: Option<Vec<u8>>,
    /// The disk that the file or tree which it would put back takes.
    pub held_bytes: u64,
}

impl Store {
    /// The store's counters.
    ///
    /// # Errors
    /// `Forked`.
    pub fn counters(&self) -> Result<Counters> {
        let aborted = self.unfinished()?.into_iter().filter(|found| found.phase == Phase::Aborted);
        let pending_records = aborted.fold(0, |sum: u64, found| sum.saturating_add(found.records));
        let (transactions, log) = (self.engine.transactions(), &self.engine.transactions().log);
        let ((applied_records, skipped_records), (syncs, read_records)) =
            (transactions.counts(), log.counts());
        let segments = &transactions.lock()?.segments;
        Ok(Counters {
            pending_records,
            applied_records,
            skipped_records,
            read_records,
            appended_bytes: segments.appended_bytes(),
            log_bytes: segments.size_bytes(),
            syncs,
        })
    }

    /// The unfinished transactions of all processes, oldest first.
    ///
    /// # Errors
    /// `Forked`.
    pub fn unfinished(&self) -> Result<Vec<Unfinished>> {
        let (mut ledger, mut found) = (self.engine.transactions().lock()?, Vec::new());
        for xid in ledger.table.check_on_all()? {
            let phase = match ledger.table.stage(xid) {
                Stage::OPEN => Phase::Open,
                Stage::PREPARED => Phase::Prepared,
                Stage::ABORTED if !ledger.table.is_over(xid) => Phase::Aborted,
                _ => continue,
            };
            let is_stuck =
                ledger.table.undoing(ChainId { xid, family: Family::Files }).is_stuck != 0;
            let (records, gid) = (ledger.table.records(xid), ledger.gid_of(xid)?);
            found.push(Unfinished { xid, phase, records, gid, is_stuck });
        }
        drop(ledger);
        for found in found.iter_mut().filter(|found| found.phase == Phase::Aborted) {
            found.is_stuck = found.is_stuck || self.pieces().is_stuck(found.xid);
        }
        found.sort_unstable_by_key(|found| found.xid);
        Ok(found)
    }

    /// More about an unfinished transaction. It takes time in proportion to the files held.
    ///
    /// # Errors
    /// `NotFound` if there is no such transaction; `Damaged`.
    pub fn details(&self, xid: u64) -> Result<Details> {
        let mut ledger = self.engine.transactions().lock()?;
        if ledger.table.stage(xid) == Stage::FREE {
            return Err(no_such(xid));
        }
        let (about, label) = ledger.about(xid)?.unzip();
        let log_bytes = ledger.log_bytes(xid);
        drop(ledger);
        let program = about.and_then(|about| {
            let name = about.who.program.split(|&byte| byte == 0).next();
            name.filter(|name| !name.is_empty()).map(<[u8]>::to_vec)
        });
        Ok(Details {
            program,
            process: about.map(|about| about.who.pid as u32),
            label: label.filter(|label| !label.is_empty()),
            began: about.map(|about| SystemTime::UNIX_EPOCH + Duration::from_nanos(about.began)),
            held_bytes: self.pieces().held_bytes(Holder::Transaction(xid))?,
            log_bytes,
        })
    }

    /// The disk that all of `.rescind` takes: the log, what transactions hold, and what is kept.
    pub fn disk_bytes(&self) -> Result<u64> {
        self.pieces().held_bytes(Holder::Store)
    }

    /// Calls `visit` with the records of an unfinished transaction, newest first, until it returns
    /// false. Records that were settled out of turn are among them.
    ///
    /// # Errors
    /// `NotFound` if there is no such transaction; `Damaged`.
    pub fn dump(&self, xid: u64, mut visit: impl FnMut(&Described<'_>) -> bool) -> Result<()> {
        let transactions = self.engine.transactions();
        if transactions.lock()?.table.stage(xid) == Stage::FREE {
            return Err(no_such(xid));
        }
        Reader::new(transactions, xid).walk(&Family::ALL, |family, &record| {
            let (what, path) = match family {
                Family::Files => {
                    self.pieces().describe(&record).map(|(what, path)| (what, Some(path)))?
                }
                Family::Host if record.kind() == KIND_PAGE_IMAGE => ("page image", None),
                Family::Host => ("host record", None),
            };
            let held = path.as_ref().map(|_| self.pieces().held_bytes(Holder::Record(&record)));
            Ok(visit(&Described { record, what, path, held_bytes: held.unwrap_or(Ok(0))? }))
        })
    }

    /// Checks the checkpoint, the key index and every record that the store still holds. Returns how
    /// many records that was. Other processes may go on working. An index that fails is built
    /// again, unless the store is open only to inspect.
    ///
    /// # Errors
    /// `Damaged`, with the file and the offset.
    pub fn verify(&self) -> Result<u64> {
        let (attachment, transactions) = (&self.engine.attachment, self.engine.transactions());
        let verified = (attachment.verify_checkpoint())
            .and_then(|()| verify_index(transactions, attachment.recovery.replayed_records))
            .and_then(|()| verify_log(transactions));
        if verified.is_err() && attachment.may_be_outdated()? {
            let cause = "the store was opened while it was being inspected; try again";
            return Err(Error::new(ErrorKind::NotReady, cause));
        }
        verified
    }
}

fn no_such(xid: u64) -> Error {
    Error::new(ErrorKind::NotFound, std::format!("there is no unfinished transaction {xid}"))
}

fn verify_index(transactions: &Transactions, replayed_records: u64) -> Result<()> {
    const BUCKETS_PER_LOCK: usize = 4096;
    for start in (0..).step_by(BUCKETS_PER_LOCK) {
        let mut ledger = transactions.lock()?;
        match ledger.index.verify(start..start + BUCKETS_PER_LOCK) {
            Ok(true) => {}
            // An inspection's replay leaves the index as it was.
            Ok(false) if transactions.log.mode.is_read_only && replayed_records != 0 => break,
            Ok(false) if ledger.knows_every_head()? => break,
            Err(damage) if transactions.log.mode.is_read_only => return Err(damage),
            _ => return ledger.rebuild_index(false),
        }
    }
    Ok(())
}

fn verify_log(transactions: &Transactions) -> Result<u64> {
    let (log, mut count, extents) = (&transactions.log, 0, transactions.lock()?.segments.extents());
    for extent in 0..extents {
        let held = || -> Result<_> {
            let segments = &mut transactions.lock()?.segments;
            Ok((extent < segments.extents() && segments.is_held(extent))
                .then(|| segments.segment(extent)))
        };
        let Some(segment) = held()? else { continue };
        let start = segment.number * log.segment_bytes();
        let (mut words, mut at) = (log.copy_out(segment, start)?, 0);
        while at < words.len() {
            let position = start + 8 * at as u64;
            if let Some(stride) = log.stride_of_erased(words[at..].as_bytes(), position) {
                at += stride as usize / 8;
                continue;
            }
            match Record::decode(words[at..].as_bytes(), position, log.mode.salt) {
                Ok(record) => at += stride_of(&record) as usize / 8,
                // The segment was freed and reused as it was read.
                Err(_) if held()?.is_none_or(|now| now.number != segment.number) => break,
                Err(error) => {
                    // Or the record was erased.
                    let old = std::mem::replace(&mut words, log.copy_out(segment, start)?);
                    if old[at] == words[at] {
                        return Err(log.damage(error, extent, position));
                    }
                    continue;
                }
            }
            count += 1;
        }
    }
    Ok(count)
}
