//! Recovery: from a checkpoint or a hint, replay the tail and abort whatever has no decision.
//!
//! It undoes nothing and walks no chain, unless the index must be built again.
//! 1. The tail is made durable before anything acts on it.
//! 2. After a power cut the log goes on at positions beyond any that the cut may have taken, so
//!    stale records and index entries can never be mistaken for new ones.
//! 3. A log that is known to have lost its end is refused, by this open and by every later one.

use std::vec::Vec;

use super::checkpoint::Checkpoints;
use super::front::{Front, OwnFront};
use super::replay::{check_log_size, goes_on, replay};
use super::snapshot::{Snapshot, UNSYNCED};
use super::trust::{REMEDY, Remains, Trust, unvouched};
use crate::ErrorKind;
use crate::os::disk::Reach;
use crate::os::error::{Doing, Error, Result};
use crate::os::home::Home;
use crate::store::log::{self, MAX_EXTENTS};
use crate::store::transactions::{Books, ChainId, Ledger, Stage, sequence_of, xid_of};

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
    /// The machine may have restarted, or the files moved, so only what was synced was trusted.
    pub after_restart: bool,
    /// The key index was built again from the log.
    pub rebuilt_index: bool,
}

/// What transactions keep in the store's directory, outside the log.
pub(crate) trait Holdings {
    /// The xid of each thing that is kept. A transaction has at most one before its first record.
    fn owners(home: &Home) -> Result<Vec<u64>>;
    /// The log may have lost records that need what this transaction keeps.
    fn distrust(home: &Home, xid: u64) -> Result<()>;
}

/// A store whose only process has just emptied the shared state.
pub(super) struct Recoverer<'r> {
    pub home: &'r Home,
    pub books: &'r Books,
    pub checkpoints: &'r Checkpoints,
    pub front: &'r mut OwnFront,
    pub checkpoint: Snapshot,
    pub copies_agree: bool,
}

impl Recoverer<'_> {
    pub fn recover<H: Holdings>(
        mut self,
        old: &Front,
        boot_time: u64,
        accept_unvouched: bool,
    ) -> Result<Recovery> {
        let (log, saved) = (&self.books.log, self.checkpoint.head);
        let (hint, survey) = (self.checkpoints.read_hint(saved.salt)?, self.books.survey_index()?);
        let remains = Remains {
            checkpoint: &saved,
            copies_agree: self.copies_agree,
            hint: hint.as_ref().map(|hint| &hint.head),
            front: old,
            stamped: survey.checkpoint,
        };
        let mut trust = Trust::new(&remains, self.checkpoints.machine, boot_time, accept_unvouched);
        let hint = hint.filter(|hint| trust.everything && hint.head.position > saved.position);
        let start = hint.as_ref().unwrap_or(&self.checkpoint);

        let mut ledger = self.books.lock()?;
        // No segment is reused until a checkpoint has passed it, which bounds the positions in use.
        let unused = (log.split(saved.position).0 + u64::from(MAX_EXTENTS)) * log.segment_bytes();
        let doubt = (!trust.everything && !trust.is_sealed).then_some(unused);
        ledger.index.load(&survey, saved.position, doubt)?;
        let is_current =
            survey.levels >= start.head.levels.max(1) && survey.checkpoint >= saved.position;
        if !is_current || trust.nothing || trust.is_lenient {
            ledger.index.discard()?;
        }
        ledger.segments.keep_from(saved.keep_from);
        start.load(&mut ledger)?;
        drop(ledger);

        if log.mode.is_read_only {
            // An inspection shows what there is. Only an open that would act on it is refused.
            trust.is_lenient = trust.nothing;
        }
        self.recover_from::<H>(&trust, boot_time).map_err(|error| match error.kind() {
            ErrorKind::Damaged if trust.nothing && !trust.is_lenient => error.recast(
                ErrorKind::Unvouched,
                format_args!("writes at process durability were lost; {REMEDY}"),
            ),
            _ => error,
        })
    }

    fn recover_from<H: Holdings>(&mut self, trust: &Trust, boot_time: u64) -> Result<Recovery> {
        let (log, saved) = (&self.books.log, self.checkpoint.head);
        let (is_read_only, mut ledger) = (log.mode.is_read_only, self.books.lock()?);
        check_log_size(&mut ledger, trust.is_lenient && !is_read_only)?;
        if trust.nothing && !trust.is_same_boot && !trust.is_lenient {
            let has_tail = ledger.segments.unpassed(&crossbeam_epoch::pin())?.is_some();
            if !trust.was_closed || saved.transactions != 0 || has_tail {
                return Err(unvouched("the machine restarted"));
            }
        }
        drop(ledger);

        let is_switching = log.mode.is_power == (saved.flags & UNSYNCED != 0);
        if !is_read_only {
            self.make_tail_durable(trust, is_switching)?;
        }
        let mut ledger = self.books.lock()?;
        let replayed_records = replay(&mut ledger, trust)?;
        let may_have_lost = !(trust.everything || (trust.is_sealed && replayed_records == 0));
        if !trust.is_lenient {
            self.check_tail(&mut ledger, trust, may_have_lost)?;
        }
        let holders = if is_read_only { 0 } else { self.account_for::<H>(&mut ledger, trust)? };
        let found = abort_undecided(&mut ledger, trust, may_have_lost)?;
        let presumed = ledger.table.xids().into_iter().filter(|&xid| ledger.is_presumed(xid));
        let unprepared = found.aborted_transactions + presumed.count() as u64;
        let next_xid = xid_of(ledger.table.next_sequence(), 0);
        drop(ledger);
        if !is_read_only {
            let now = self.home.disk.now_exactly();
            let lost_until = match trust.everything {
                true => 0,
                false if trust.is_same_boot => now,
                false => boot_time,
            };
            let unfinished = [unprepared, found.prepared_transactions + holders];
            self.books.writes.recover(log.mode.salt, now, lost_until, unfinished, next_xid);
            self.resume(trust, may_have_lost, is_switching)?;
        }
        Ok(Recovery { replayed_records, after_restart: !trust.everything, ..found })
    }

    fn make_tail_durable(&self, trust: &Trust, is_switching: bool) -> Result<()> {
        let (log, Snapshot { file, bytes, .. }) = (&self.books.log, &self.checkpoint);
        if !trust.everything {
            // Replay from the checkpoint may overwrite entries that a hint would rely on.
            self.checkpoints.erase_hint()?;
        }
        if trust.sync_failed {
            let size_bytes = log.file().size_bytes().doing("reading", log::FILE)?;
            log.file().rewrite(0, size_bytes).doing("writing", log::FILE)?;
        }
        if is_switching {
            return log.sync(log.file().fd, Reach::FileSystem);
        }
        if log.mode.is_power && !self.copies_agree {
            self.checkpoints.write_copy(log, file, bytes, true)?;
        }
        if log.mode.is_power { log.sync(log.file().fd, Reach::Data) } else { Ok(()) }
    }

    /// Tells a torn tail from damage: a record is damaged if the log is known to have gone on.
    fn check_tail(
        &mut self,
        ledger: &mut Ledger<'_>,
        trust: &Trust,
        may_have_lost: bool,
    ) -> Result<()> {
        let (log, end) = (ledger.log(), ledger.log().end());
        let extent = ledger.segments.extent_of(end)?;
        if trust.reaches <= end && !(may_have_lost && goes_on(log, extent, trust.nothing)?) {
            return Ok(());
        }
        self.front.note_shortfall(trust.reaches.max(end + 1));
        let error =
            crate::Error::damaged("a record fails its checksum, and the log once went on", 0);
        Err(log.damage(error, extent, end))
    }

    /// A transaction may have left files and no record. Its xid must not be issued again. Gives
    /// the number of those that have left any.
    fn account_for<H: Holdings>(&self, ledger: &mut Ledger<'_>, trust: &Trust) -> Result<u64> {
        let (mut owners, next) = (H::owners(self.home)?, ledger.table.next_sequence());
        owners.retain(|xid| xid >> 63 == 0);
        owners.sort_unstable();
        if trust.nothing && !trust.is_lenient {
            let unknown = &owners[owners.partition_point(|&xid| sequence_of(xid) < next)..];
            let was_never_opened = trust.is_sealed || !trust.is_same_boot;
            if unknown.windows(2).any(|pair| pair[0] == pair[1])
                || (was_never_opened && !unknown.is_empty())
            {
                return Err(unvouched("writes were lost"));
            }
        }
        owners.dedup();
        for &xid in &owners {
            ledger.table.retire_sequence(sequence_of(xid));
            if trust.nothing || trust.is_lenient {
                H::distrust(self.home, xid)?;
            }
        }
        Ok(owners.len() as u64)
    }

    /// Readies the store for new work.
    fn resume(&self, trust: &Trust, may_have_lost: bool, is_switching: bool) -> Result<()> {
        let (books, log, mut ledger) = (self.books, &self.books.log, self.books.lock()?);
        if !may_have_lost {
            ledger.segments.claim()?;
        } else if let Err(error) =
            ledger.segments.jump_to(log.split(log.end()).0 + u64::from(MAX_EXTENTS) + 1)
        {
            stay_in_place(&mut ledger, trust, error)?;
        }
        let was_rebuilt = !ledger.index.has_header();
        drop(ledger);
        if trust.sync_failed {
            self.checkpoints.rewrite_unsynced(books)?;
        } else if !may_have_lost {
            log.declare_sound(log.end());
        }
        if self.copies_agree && !log.mode.is_power && !is_switching {
            self.checkpoints.note_copies_agree();
        }
        let is_due = self.checkpoints.count_from(log, self.checkpoint.head.position);
        if !trust.everything || was_rebuilt || is_switching || !self.copies_agree || is_due {
            self.checkpoints.take(books, 0, log.mode.is_power || is_switching)?;
        }
        log.declare_sound(0);
        self.checkpoints.write_hint(books)
    }
}

/// A short log has no spare segment for rule 2. If the disk has no room for one, every stale record
/// and index entry is removed instead, which is quick since the log is short.
fn stay_in_place(ledger: &mut Ledger<'_>, trust: &Trust, error: Error) -> Result<()> {
    let (log, file) = (ledger.log(), ledger.log().file());
    let size_bytes = file.size_bytes().doing("reading", log::FILE)?;
    if !error.is_lack_of_space() || size_bytes >= 2 * log.segment_bytes() {
        return Err(error);
    }
    file.shorten(ledger.segments.size_bytes()).doing("shrinking", log::FILE)?;
    ledger.segments.claim()?;
    file.wipe(log.split(log.end()).1, ledger.segments.size_bytes()).doing("writing", log::FILE)?;
    if log.mode.is_power {
        log.sync_again()?;
    }
    ledger.rebuild_index(trust.is_lenient)
}

fn abort_undecided(
    ledger: &mut Ledger<'_>,
    trust: &Trust,
    may_have_lost: bool,
) -> Result<Recovery> {
    let (mut found, is_read_only) = (Recovery::default(), ledger.log().mode.is_read_only);
    if trust.is_lenient && !is_read_only {
        ledger.salvage_chains()?;
    }
    // Only at `power` durability does a prepare leave out its sync.
    if may_have_lost && !trust.nothing && !trust.is_lenient {
        ledger.prepare_declared()?;
    }
    for xid in ledger.table.xids() {
        // Replay leaves no transaction an owner, so this aborts the open ones.
        match ledger.table.check_on(xid)? {
            Stage::PREPARED => found.prepared_transactions += 1,
            _ if ChainId::all_of(xid).iter().all(|&id| ledger.table.chain(id).head == 0) => {
                ledger.release(xid)
            }
            _ => {
                found.aborted_transactions += 1;
                found.pending_records =
                    found.pending_records.saturating_add(ledger.table.records(xid));
            }
        }
        ChainId::all_of(xid).into_iter().for_each(|id| ledger.widen(id, may_have_lost));
    }
    ledger.derive()?;
    found.rebuilt_index =
        !is_read_only && (ledger.index.is_stale() || !ledger.knows_every_head()?);
    if found.rebuilt_index {
        ledger.rebuild_index(trust.is_lenient)?;
    }
    Ok(found)
}
