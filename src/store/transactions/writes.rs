//! How late the store's own processes may have written to a file, so that undo can tell their
//! writes from another program's. Times are nanoseconds since 1970.
//!
//! It outlives a killed process, and a power cut is made up for by the time of the restart. Files
//! share entries, which can only make another program's write pass for one of the store's.

use std::ops::RangeInclusive;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use crate::os::disk::Disk;
use crate::os::shared::{Carver, Part, WRITES_BYTES, shareable};

/// A write that takes longer to start, and whose process is then killed, looks like another's.
const LONGEST_WRITE: u64 = 5_000_000_000;
/// These bits of a deadline tell apart the files of one entry. With none set it is for them all.
const WHOSE: u64 = 0xFFFF;
const ENTRIES: usize = 126;

#[repr(C)]
struct Entry {
    /// The deadline of the write that is under way, or 0.
    open: AtomicU64,
    /// The latest deadline of one whose end was not seen.
    unended: AtomicU64,
    /// When a write of pages last ended.
    ended: AtomicU64,
}

#[repr(C)]
struct Table {
    /// Anything else is what an earlier release, or another store, left here.
    seal: AtomicU64,
    losses: [AtomicU64; 2],
    /// Xids from this one on began after those losses.
    unharmed: AtomicU64,
    entries: [Entry; ENTRIES],
}

shareable!(atomic Table);
static_assertions::const_assert!(size_of::<Table>() <= WRITES_BYTES);

/// Until when the disk may have lost what was not synced, or 0.
#[derive(Clone, Copy, Default)]
pub(crate) struct Losses {
    pub of_anyone: u64,
    /// The same, while some transaction was neither prepared nor finished.
    pub of_unprepared: u64,
}

pub(crate) struct Writes(Part<Table>);

/// Dropping it leaves the write in doubt, as a kill would.
pub(crate) struct Underway<'w>(&'w Entry, u64);

impl Writes {
    pub fn new(carver: &mut Carver) -> Self {
        Self(carver.array(1))
    }

    /// For the only process. `lost_until` is 0 if all that was written is provably still there.
    /// The counts are of the transactions that may have stopped anywhere, and of the others that have left anything.
    pub fn recover(
        &self,
        salt: u64,
        now: u64,
        mut lost_until: u64,
        [cut, others]: [u64; 2],
        next_xid: u64,
    ) {
        let table = &*self.0;
        if table.seal.load(SeqCst) != !salt || cut + others == 0 {
            let words = table.entries.iter().flat_map(|it| [&it.open, &it.unended, &it.ended]);
            words.chain(&table.losses).for_each(|word| word.store(0, SeqCst));
            lost_until = if lost_until == 0 { now } else { lost_until };
        }
        if lost_until != 0 {
            table.unharmed.store(next_xid, SeqCst);
        }
        for (loss, count) in table.losses.iter().zip([cut + others, cut]) {
            loss.fetch_max(if count == 0 { 0 } else { lost_until }, SeqCst);
        }
        table.seal.store(!salt, SeqCst);
    }

    pub fn losses(&self) -> Losses {
        let [of_anyone, of_unprepared] = self.0.losses.each_ref().map(|loss| loss.load(SeqCst));
        Losses { of_anyone, of_unprepared }
    }

    /// Those that can have taken this transaction's writes.
    pub fn losses_of(&self, xid: u64) -> Losses {
        if xid < self.0.unharmed.load(SeqCst) { self.losses() } else { Losses::default() }
    }

    fn entry(&self, key: u64) -> &Entry {
        &self.0.entries[(key % ENTRIES as u64) as usize]
    }

    pub fn begin(&self, key: u64, now: u64) -> Underway<'_> {
        let (entry, deadline) = (self.entry(key), (now + LONGEST_WRITE) & !WHOSE | whose(key));
        let _ = entry.open.fetch_update(SeqCst, SeqCst, |other| {
            if other != 0 {
                let _ = entry.unended.fetch_update(SeqCst, SeqCst, |old| {
                    let is_shared = old != 0 && (old ^ other) & WHOSE != 0;
                    Some(old.max(other) & if is_shared { !WHOSE } else { !0 })
                });
            }
            Some(deadline)
        });
        Underway(entry, deadline)
    }

    /// The times that the last write to this file which was not seen to end may have.
    pub fn unended(&self, key: u64) -> RangeInclusive<u64> {
        let Entry { open, unended, .. } = self.entry(key);
        let deadlines = [open, unended].map(|deadline| deadline.load(SeqCst)).into_iter();
        let last = deadlines.filter(|time| [0, whose(key)].contains(&(time & WHOSE))).max();
        last.filter(|&last| last != 0).map_or(RangeInclusive::new(1, 0), |last| {
            last.saturating_sub(LONGEST_WRITE + WHOSE)..=last
        })
    }

    /// The latest time of any write of this file's pages.
    pub fn latest(&self, key: u64) -> u64 {
        let unended = *self.unended(key).end();
        unended.max(self.entry(key).ended.load(SeqCst)).max(self.losses().of_anyone)
    }

    /// Whatever has been written to the file so far counts as the store's.
    pub fn note_pages(&self, key: u64, disk: &dyn Disk) {
        self.entry(key).ended.fetch_max(disk.now_exactly(), SeqCst);
    }
}

fn whose(key: u64) -> u64 {
    key >> 48 | 1
}

impl Underway<'_> {
    pub fn end(self) {
        let _ = self.0.open.compare_exchange(self.1, 0, SeqCst, SeqCst);
    }
}
