//! Recovery: from a checkpoint or a hint, replay the tail and abort whatever has no decision.
//!
//! It undoes nothing and walks no chain, so its time does not depend on their length.
//! 1. The tail is made durable before anything acts on it.
//! 2. After a power cut the log goes on at positions beyond any that the cut may have taken, so
//!    stale records and index entries can never be mistaken for new ones.

use std::sync::atomic::Ordering::SeqCst;
use std::vec::Vec;

use super::apply::{KIND_MARK, family_of, slot_of};
use super::checkpoint::{CLOSED, Snapshot, UNSYNCED};
use super::disk::Reach;
use super::engine::{Engine, Locked};
use super::error::{Doing, Error, Result};
use super::log::stride_of;
use super::replay::Trust;
use super::segments::{LENGTH, MAX_EXTENTS, NUMBER};
use super::shared::{ABORTED, FREE, Family, LAYOUT, OPEN, PREPARED};
use crate::ErrorKind;
use crate::undo::Record;
use crate::undo::key_index::{Chain, Covered};

/// What an open found. All zeros if the store was new, or already open in another process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Recovery {
    /// Records replayed from the log's tail.
    pub replayed_records: u64,
    /// Transactions left aborted, with undo still to do.
    pub aborted_transactions: u64,
    /// Their records.
    pub pending_records: u64,
    /// Transactions that wait for a decision.
    pub prepared_transactions: u64,
    /// The machine had restarted, or the files had moved, so only what was synced was trusted.
    pub after_restart: bool,
    /// The key index was built again from the log.
    pub rebuilt_index: bool,
}

impl Engine {
    pub(super) fn recover(
        &self,
        checkpoint: Snapshot,
        copies_agree: bool,
        accept_unvouched: bool,
    ) -> Result<Recovery> {
        let saved = checkpoint.head;
        let hint = Snapshot::read(&*self.disk, self.hint.fd, "hint")?
            .filter(|hint| hint.head.salt == self.salt);
        let trust = self.trust(&checkpoint, hint.as_ref());
        let levels = self.sound_levels()?;
        let rebuild = levels < saved.levels.max(1) || trust.nothing;
        let later_hint = hint.filter(|hint| hint.head.position > saved.position);
        let was_left_idle = saved.flags & CLOSED != 0
            && saved.transactions == 0
            && copies_agree
            && later_hint.is_none();
        let start = later_hint.as_ref().filter(|_| trust.everything).unwrap_or(&checkpoint);
        let rebuild = rebuild || levels < start.head.levels;

        self.reset_shared(trust.sync_failed)?;
        let mut locked = self.lock()?;
        locked.views.skip_index = rebuild || self.is_inspecting;
        locked.state.levels = if rebuild { 0 } else { levels };
        locked.state.keep_from = saved.keep_from;
        locked.state.covered = Covered { started: saved.position, completed: saved.position };
        locked.load(start)?;
        locked.check_log_size(trust.nothing && accept_unvouched)?;
        if trust.nothing && !accept_unvouched && !self.is_inspecting {
            let is_idle = was_left_idle && locked.unpublished(&crossbeam_epoch::pin())?.is_none();
            is_idle.then_some(()).ok_or_else(unvouched)?;
        }
        drop(locked);

        let switching = self.is_power == (saved.flags & UNSYNCED != 0);
        if !self.is_inspecting {
            self.prepare_replay(&trust, switching, &checkpoint, copies_agree)?;
        }
        let mut locked = self.lock()?;
        let replayed_records = locked.replay(&trust)?;
        locked.check_tail(&trust)?;
        if rebuild && !self.is_inspecting {
            // The segments of a transaction that was undone whole may already hold other records.
            locked.abort_undecided(false)?;
            drop(locked);
            self.rebuild_index(trust.nothing)?;
            locked = self.lock()?;
        }
        let found = locked.abort_undecided(!trust.everything && !rebuild)?;
        drop(locked);
        if !self.is_inspecting {
            self.resume(&trust, rebuild, switching, copies_agree)?;
        }
        Ok(Recovery {
            replayed_records,
            after_restart: !trust.everything,
            rebuilt_index: rebuild && !self.is_inspecting,
            ..found
        })
    }

    /// Reads what the last processes left in shared memory, before it is emptied.
    fn trust(&self, checkpoint: &Snapshot, hint: Option<&Snapshot>) -> Trust {
        let control = self.control();
        let is_ours = control.salt.load(SeqCst) == self.salt;
        let sync_failed = is_ours && control.failed.load(SeqCst) != 0;
        let everything = hint.is_some_and(|hint| hint.head.machine == self.machine) && !sync_failed;
        let same_boot = hint
            .into_iter()
            .chain([checkpoint])
            .any(|saved| saved.head.machine[0] == self.machine[0]);
        let is_whole = everything && is_ours && control.layout.load(SeqCst) == LAYOUT;
        Trust {
            everything,
            nothing: checkpoint.head.flags & UNSYNCED != 0 && !same_boot,
            sync_failed,
            reaches: if is_whole { control.end.load(SeqCst) } else { 0 },
        }
    }

    fn prepare_replay(
        &self,
        trust: &Trust,
        switching: bool,
        checkpoint: &Snapshot,
        copies_agree: bool,
    ) -> Result<()> {
        if !trust.everything {
            // Replay from the checkpoint may overwrite entries that a hint would rely on.
            self.disk.write(self.hint.fd, 0, &[0; 16]).doing("writing", "hint")?;
        }
        if trust.sync_failed {
            self.log
                .rewrite(0, self.log.size_bytes().doing("reading", "log")?)
                .doing("writing", "log")?;
        }
        if switching {
            return self.sync(self.log.fd, Reach::FileSystem);
        }
        if self.is_power && !copies_agree {
            self.write_copy(checkpoint.file, &checkpoint.bytes, true)?;
        }
        if self.is_power { self.sync(self.log.fd, Reach::Data) } else { Ok(()) }
    }

    /// Readies the store for new work.
    fn resume(
        &self,
        trust: &Trust,
        rebuilt: bool,
        switching: bool,
        copies_agree: bool,
    ) -> Result<()> {
        let leftovers = self.builtin.leftovers(self)?;
        let mut locked = self.lock()?;
        for &xid in &leftovers {
            match locked.slot(xid) {
                Some(slot) => slot.keeps_files = 1,
                None => self.control().has_leftovers.store(1, SeqCst),
            }
        }
        // A transaction may have left files and no record. Its xid must not be issued again.
        let sequences =
            leftovers.iter().map(|xid| (xid >> 16) + 1).filter(|sequence| sequence >> 47 == 0);
        locked.state.next_sequence = sequences.fold(locked.state.next_sequence, u64::max);
        if !trust.everything {
            // A copy of the store may have holes where its blocks were reserved.
            self.disk
                .allocate(self.index.fd, 0, self.index_bytes(locked.state.levels))
                .doing("reserving space", "index")?;
            let (number, length) = self.split(self.end());
            let extent = locked.extent_of(self.end())?;
            locked.row(extent)[LENGTH] = length;
            let extent = locked.take_extent(|locked, extent| !locked.has_holder(extent))?;
            locked.start_segment(number + u64::from(MAX_EXTENTS) + 1, extent)?;
        }
        if trust.sync_failed {
            locked.rewrite_unsynced()?;
        }
        let is_due = locked.is_checkpoint_due();
        drop(locked);
        self.control().synced.store(if trust.everything { self.end() } else { 0 }, SeqCst);
        if !trust.everything || rebuilt || switching || !copies_agree || is_due {
            self.checkpoint(0, self.is_power || switching)?;
        }
        if rebuilt {
            self.vouch_for_index(true)?;
        }
        self.control().failed.store(0, SeqCst);
        self.lock()?.write_hint();
        Ok(())
    }

    /// Builds the chains and the index again from the segments that unfinished transactions hold.
    /// With `is_lenient`, each chain keeps as much of its start as is whole.
    fn rebuild_index(&self, is_lenient: bool) -> Result<()> {
        self.disk.set_size(self.index.fd, 0).doing("emptying", "index")?;
        if self.is_power {
            self.sync(self.index.fd, Reach::Data)?;
        }
        let mut locked = self.lock()?;
        locked.add_level()?;
        locked.views.skip_index = false;
        locked.state.covered = Covered::default();
        locked.chains().fill(Chain::default());
        locked.slots().iter_mut().for_each(|slot| slot.undoing = Default::default());
        let mut segments: Vec<(u64, u32)> =
            (0..locked.state.extents).map(|extent| (locked.row(extent)[NUMBER], extent)).collect();
        segments.retain(|&(number, extent)| number != 0 && locked.has_holder(extent));
        segments.sort_unstable();
        for (number, extent) in segments {
            let (guard, start) = (crossbeam_epoch::pin(), number * self.segment_bytes());
            let (mut position, end) = (start, start + locked.length_of(extent));
            while position < end {
                let record = match locked.read(position, &guard) {
                    Err(_) if is_lenient => break,
                    record => record?,
                };
                locked.reindex(&record, extent, is_lenient)?;
                position += stride_of(&record);
            }
        }
        Ok(())
    }
}

fn unvouched() -> Error {
    let cause = "the machine restarted while the store was in use at process durability, so its log may be \
                 incomplete; open it with accept_unvouched, or run `rescind recover --accept-unvouched`";
    Error::new(ErrorKind::Unvouched, cause).in_file(super::DIRECTORY)
}

impl Locked<'_> {
    fn reindex(&mut self, record: &Record<'_>, extent: u32, is_lenient: bool) -> Result<()> {
        let at = slot_of(record.xid());
        if self.slots().get(at).is_none_or(|slot| slot.xid != record.xid() || slot.phase == FREE) {
            return Ok(());
        }
        if let Some(family) = family_of(record.kind()) {
            if !is_lenient || self.chains()[2 * at + family as usize].head == record.previous() {
                self.apply(record, extent, None)?;
            }
        } else if record.kind() == KIND_MARK {
            let family = Family::of(record.offset() as usize);
            if record.previous() <= self.chains()[2 * at + family as usize].head {
                self.apply(record, extent, None)?;
                self.finish_mark(at, family)?;
            }
        }
        Ok(())
    }

    fn abort_undecided(&mut self, after_power_cut: bool) -> Result<Recovery> {
        let mut found = Recovery::default();
        for at in 0..self.slots().len() {
            let [host, files] = [self.chains()[2 * at], self.chains()[2 * at + 1]];
            match self.slots()[at].phase {
                FREE => continue,
                PREPARED => found.prepared_transactions += 1,
                OPEN | ABORTED if host.head | files.head != 0 => {
                    self.slots()[at].phase = ABORTED;
                    found.aborted_transactions += 1;
                    found.pending_records = found
                        .pending_records
                        .saturating_add(host.records.saturating_add(files.records));
                }
                _ => self.release(at),
            }
            self.widen(2 * at, after_power_cut);
            self.widen(2 * at + 1, after_power_cut);
        }
        self.derive()?;
        Ok(found)
    }

    /// Marks as unwritten everything that a failed sync may have lost.
    pub fn rewrite_unsynced(&mut self) -> Result<()> {
        let engine = self.engine;
        for extent in 0..self.state.extents {
            if self.row(extent)[NUMBER] >= engine.split(self.state.keep_from).0.max(1) {
                let start = engine.file_offset(extent, 0);
                engine
                    .log
                    .rewrite(start, start + self.length_of(extent))
                    .doing("writing", "log")?;
            }
        }
        self.state.copies_agree = 0;
        engine.index.rewrite(0, engine.index_bytes(self.state.levels)).doing("writing", "index")
    }
}
