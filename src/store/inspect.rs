//! Looking at a store: its counters, its transactions, a chain, and a check of all that it holds.

use std::sync::atomic::Ordering::Relaxed;
use std::vec::Vec;

use zerocopy::IntoBytes;

use super::Store;
use super::checkpoint::{COPIES, Snapshot};
use super::disk::{File, Open};
use super::engine::{Backing, Engine};
use super::error::{Doing, Error, Result, own_path};
use super::log::stride_of;
use super::segments::NUMBER;
use super::shared::{ABORTED, Family, OPEN, PREPARED};
use crate::ErrorKind;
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
    /// The drain has been through it, and an inverse failed. [`Store::drain`] says why.
    pub is_stuck: bool,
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
}

impl Store {
    /// The store's counters.
    ///
    /// # Errors
    /// `Forked`.
    pub fn counters(&self) -> Result<Counters> {
        let aborted = self.unfinished()?.into_iter().filter(|found| found.phase == Phase::Aborted);
        let pending_records = aborted.fold(0, |sum: u64, found| sum.saturating_add(found.records));
        let (control, locked) = (self.engine.control(), self.engine.lock()?);
        Ok(Counters {
            pending_records,
            applied_records: locked.state.applied,
            skipped_records: locked.state.skipped,
            read_records: control.records_read.load(Relaxed),
            appended_bytes: locked.state.log_bytes,
            log_bytes: u64::from(locked.state.extents) * self.engine.segment_bytes(),
            syncs: control.syncs.load(Relaxed),
        })
    }

    /// The unfinished transactions of all processes, oldest first.
    ///
    /// # Errors
    /// `Forked`.
    pub fn unfinished(&self) -> Result<Vec<Unfinished>> {
        let (mut locked, mut found) = (self.engine.lock()?, Vec::new());
        locked.check_on_all()?;
        for at in 0..locked.slots().len() {
            let slot = locked.slots()[at];
            let phase = match slot.phase {
                OPEN => Phase::Open,
                PREPARED => Phase::Prepared,
                ABORTED if !locked.is_over(at) => Phase::Aborted,
                _ => continue,
            };
            let records =
                locked.chains()[2 * at].records.saturating_add(locked.chains()[2 * at + 1].records);
            let is_stuck = slot.undoing[Family::Files as usize].stuck != 0;
            found.push(Unfinished {
                xid: slot.xid,
                phase,
                records,
                gid: locked.gid_of(slot.xid)?,
                is_stuck,
            });
        }
        found.sort_unstable_by_key(|found| found.xid);
        Ok(found)
    }

    /// Calls `visit` with the records of an unfinished transaction, newest first, until it returns
    /// false. Records that were settled out of turn are among them.
    ///
    /// # Errors
    /// `NotFound` if there is no such transaction; `Damaged`.
    pub fn dump(&self, xid: u64, mut visit: impl FnMut(&Described<'_>) -> bool) -> Result<()> {
        let engine = &*self.engine;
        if engine.lock()?.slot(xid).is_none() {
            let cause = std::format!("there is no unfinished transaction {xid}");
            return Err(Error::new(ErrorKind::NotFound, cause));
        }
        engine.walk(xid, &[Family::Host, Family::Files], |family, &record| {
            let (what, path) = match family {
                Family::Files => {
                    engine.builtin.describe(&record).map(|(what, path)| (what, Some(path)))?
                }
                Family::Host if record.kind() == KIND_PAGE_IMAGE => ("page image", None),
                Family::Host => ("host record", None),
            };
            Ok(visit(&Described { record, what, path }))
        })
    }

    /// Checks the checkpoint, the key index and every record that the store still holds. Returns how
    /// many records that was. Other processes may go on working.
    ///
    /// # Errors
    /// `Damaged`, with the file and the offset.
    pub fn verify(&self) -> Result<u64> {
        let engine = &*self.engine;
        let verified = engine
            .verify_checkpoint()
            .and_then(|()| engine.verify_index())
            .and_then(|()| engine.verify_log());
        if verified.is_err()
            && matches!(engine.backing, Backing::Private(_))
            && !engine.presence.is_alone()?
        {
            return Err(Error::new(
                ErrorKind::NotReady,
                "the store was opened while it was being inspected; try again",
            ));
        }
        verified
    }
}

impl Engine {
    /// Visits the records of a transaction's chains, newest first, until `visit` gives false or the
    /// transaction ends. It needs no lease.
    pub(crate) fn walk(
        &self,
        xid: u64,
        families: &[Family],
        mut visit: impl FnMut(Family, &Record<'_>) -> Result<bool>,
    ) -> Result<()> {
        let mut next = [0; 2];
        for &family in families {
            next[family as usize] = self.head(xid, family)?;
        }
        while next != [0; 2] {
            let (family, mut locked) = (usize::from(next[1] > next[0]), self.lock()?);
            if locked.slot(xid).is_none() {
                break;
            }
            let (position, extent) = (next[family], locked.extent_of(next[family])?);
            let stride = stride_of(&locked.read(position, &crossbeam_epoch::pin())?);
            let words = self.copy_out(extent, position, self.split(position).1 + stride)?;
            drop(locked);
            let record = Record::decode(words.as_bytes(), position, self.salt);
            let record = record.map_err(|error| self.log_damage(error, extent, position))?;
            if !visit(Family::of(family), &record)? {
                break;
            }
            next[family] = record.previous();
        }
        Ok(())
    }

    fn verify_checkpoint(&self) -> Result<()> {
        self.check_process()?;
        let _none_being_written = self.control().checkpoint.lock()?;
        for name in COPIES {
            let copy = File::open(&self.disk, self.home.fd, name.as_bytes(), Open::Read)
                .doing("opening", name)?;
            if Snapshot::read(&*self.disk, copy.fd, name)?.is_none() {
                let cause = "this copy of the checkpoint is not whole; recovery writes it again from the other";
                return Err(Error::new(ErrorKind::Damaged, cause).in_file(own_path(name)).at(0));
            }
        }
        Ok(())
    }

    fn verify_index(&self) -> Result<()> {
        const BUCKETS_PER_LOCK: usize = 4096;
        if self.sound_levels()? == 0 {
            let cause = "the key index is unusable; recovery builds it again from the log";
            return Err(Error::new(ErrorKind::Damaged, cause).in_file(own_path("index")).at(0));
        }
        for start in (0..).step_by(BUCKETS_PER_LOCK) {
            let mut locked = self.lock()?;
            let index = locked.index();
            if start >= index.buckets.len() {
                break;
            }
            for at in start..index.buckets.len().min(start + BUCKETS_PER_LOCK) {
                index.checked(at).map_err(|error| self.index_damage(error))?;
            }
        }
        Ok(())
    }

    fn verify_log(&self) -> Result<u64> {
        let (mut count, extents) = (0, self.lock()?.state.extents);
        for extent in 0..extents {
            let held = || -> Result<Option<(u64, u64)>> {
                let mut locked = self.lock()?;
                let is_held = extent < locked.state.extents && locked.is_held(extent);
                Ok(is_held.then(|| (locked.row(extent)[NUMBER], locked.length_of(extent))))
            };
            let Some((number, length)) = held()? else { continue };
            let start = number * self.segment_bytes();
            let (words, mut at) =
                (self.copy_out(extent, start, length.min(self.segment_bytes()))?, 0);
            while at < words.len() {
                let position = start + 8 * at as u64;
                match Record::decode(words[at..].as_bytes(), position, self.salt) {
                    Ok(record) => at += stride_of(&record) as usize / 8,
                    // The segment was freed and reused as it was read.
                    Err(_) if held()?.is_none_or(|(now, _)| now != number) => break,
                    Err(error) => return Err(self.log_damage(error, extent, position)),
                }
                count += 1;
            }
        }
        Ok(count)
    }
}
