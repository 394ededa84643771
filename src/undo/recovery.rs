//! After a crash: finding the unfinished transactions, and undoing them.
//!
//! Both may be killed at any point and run again.

use core::sync::atomic::Ordering::{Relaxed, Release};

use super::host::{Host, Progress, Stopped};
use super::log::Log;
use super::record::{KIND_MARK, mask};
use super::ring::SETTLED_SALT;
use super::rollback::sweep;
use super::table::{Entry, Phase};
use super::tracker::Tracker;
use super::transactions::Chain;
use super::walk::Walk;
use crate::{Error, ErrorKind};

impl Log<'_> {
    /// Finds the transactions that had not ended, and returns how many they are. Call it after a
    /// crash, before any other change to the log. Earlier [`Transaction`](super::Transaction)s
    /// stop being valid. A chain that [`Self::append`] wrote is never found.
    ///
    /// With no tracker, it writes them to `chains`, for [`Self::recover`], and reads none of their
    /// records. With one, it empties the tracker and enters them as aborted, so that new work can
    /// start before they are undone; `chains` is not used.
    ///
    /// # Errors
    /// `Damaged`, with the position. `TooSmall` if `chains` is. With a tracker, `Full` or
    /// `UndoPending` if they were written without one and do not fit it: call again with none.
    pub fn find_unfinished(
        &mut self,
        tracker: Option<&mut Tracker<'_>>,
        chains: &mut [Chain],
    ) -> Result<usize, Error> {
        self.require_alone()?;
        if self.table().is_empty() {
            tracker.into_iter().for_each(Tracker::clear);
            return Ok(0);
        }
        self.table().iter().try_for_each(|entry| self.require_sound(entry))?;
        self.state().marks_owed.store(0, Relaxed);
        for entry in self.unfinished() {
            self.reach(entry.head().max(entry.marks()))?;
        }
        self.unfinished().try_for_each(|entry| self.apply_marks(entry))?;
        self.state().free_entry.store(u32::MAX, Relaxed);
        for (at, entry) in self.table().iter().enumerate().rev() {
            if !entry.has_records() {
                self.end_entry(at);
            } else {
                entry.ticket.store(self.next_ticket(at, tracker.is_some()).0, Relaxed);
                entry.enter(if tracker.is_some() { Phase::Aborted } else { Phase::Found });
            }
        }
        match tracker {
            Some(tracker) => self.fill_tracker(tracker).inspect_err(|_| tracker.clear())?,
            None if chains.len() < self.unfinished().count() => {
                return Err(Error::new(ErrorKind::TooSmall, "there are more unfinished chains"));
            }
            None => {
                for (chain, entry) in chains.iter_mut().zip(self.unfinished()) {
                    *chain = self.chain(entry.transaction(), 0)?;
                }
            }
        }
        Ok(self.unfinished().count())
    }

    /// [`Self::rollback`] for many chains at once, which is faster than one after another. Threads
    /// share the work by each taking a part of `chains`.
    ///
    /// # Errors
    /// As [`Self::rollback`].
    pub fn recover<H: Host>(
        &self,
        chains: &mut [Chain],
        host: &mut H,
        budget_records: usize,
    ) -> Result<Progress, Stopped<H::Error>> {
        sweep(&self.ring(), chains, |chain| &mut chain.walk, host, budget_records)
    }

    fn unfinished(&self) -> impl Iterator<Item = &Entry> {
        self.table().iter().filter(|entry| entry.has_records())
    }

    /// Moves the end past the record at `position`, whose entry got ahead of the state.
    fn reach(&self, position: u64) -> Result<(), Error> {
        if position < self.end() {
            return Ok(());
        }
        if position >> 62 != 0 {
            return Err(Error::damaged("a link points outside the log", position));
        }
        let ring = self.ring_between(position, position + self.to_wrap(position));
        let end = position + ring.read(position)?.record.stride();
        self.state().start.fetch_max(end.saturating_sub(self.capacity()), Relaxed);
        self.state().end.store(end, Release);
        Ok(())
    }

    /// Salts the checksum of each record that a mark names, so that every walk passes over it.
    /// The marks stay, so it does not matter which of these changes reach the disk.
    fn apply_marks(&self, entry: &Entry) -> Result<(), Error> {
        let (ring, mut marks) = (self.ring(), Walk::new(entry.xid(), entry.marks(), 0));
        while !marks.is_done() {
            let mark = marks.step(&ring)?.record;
            let (KIND_MARK, &[position]) = (mark.kind, mark.keys()) else {
                return Err(Error::damaged(
                    "a mark leads to another kind of record",
                    mark.position,
                ));
            };
            let settled = ring.follow(entry.xid(), position, mark.position)?;
            if let Some((first, _)) = ring.place(position).filter(|_| !settled.is_settled) {
                let checksum = first.cast::<u64>();
                let change = mask(position) ^ mask(position ^ SETTLED_SALT);
                // SAFETY: a record lies there, aligned. The log is ours alone, and no reference to
                // a checksum is live. Volatile makes it one store, which a kill cannot tear.
                unsafe { checksum.write_volatile(checksum.read() ^ change) };
            }
        }
        Ok(())
    }

    fn fill_tracker(&self, tracker: &mut Tracker<'_>) -> Result<(), Error> {
        tracker.clear();
        let (ring, mut parts) = (self.ring(), tracker.parts());
        for entry in self.unfinished() {
            let transaction = entry.transaction();
            parts.restore(transaction, &ring, Walk::new(entry.xid(), entry.head(), 0))?;
            if parts.head_position(transaction)?.is_none() {
                self.end_entry(transaction.slot());
            }
        }
        let (start, end) = self.bounds();
        if self.marks_that_fit(start.min(end), end) < parts.keys_in_use() {
            return Err(Error::new(ErrorKind::Full, "the log has no room to settle keys"));
        }
        self.owe_marks(Some(tracker));
        Ok(())
    }
}
