//! Telling another program's writes from a transaction's own.
//!
//! **Undo never deletes or overwrites what another program wrote** between the transaction's calls,
//! or after it died. The path is stuck, or those bytes are kept. The evidence is a file's time:
//! 1. A new file is complete before it is placed, so its record has its fingerprint.
//! 2. A write in place ends by *stamping* the file: the last bits of its time name the transaction.
//! 3. A paged file is written too often for that, so the store notes when it last was.
//! 4. Whatever a kill or a power cut alone could have left counts as the transaction's own.

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};
use zerocopy::IntoBytes;

use super::paths::keys;
use super::records::payload::EVIDENCE;
use super::root::Root;
use crate::ErrorKind;
use crate::os::disk::{Change, Fd, Io, Stat};
use crate::os::error::Error;

const SECOND: u64 = 1_000_000_000;
/// The kernel's coarse clock is never further behind.
const TICK: u64 = SECOND / 100;
/// A stamp moves a time on by at most a quarter of a millisecond.
const STAMP_BITS: u32 = (1 << 18) - 1;

pub(crate) const OVERWRITTEN: &str =
    "another program has written to the file since; abandon the undo to leave the file as it is";

pub(crate) fn overwritten() -> Error {
    Error::new(ErrorKind::Unrestored, OVERWRITTEN)
}

/// Seconds and nanoseconds.
pub(crate) type Time = (i64, u32);

pub(crate) fn nanoseconds((seconds, fraction): Time) -> u64 {
    (seconds.max(0) as u64).saturating_mul(SECOND).saturating_add(fraction.into())
}

/// For a record's `offset`.
pub(crate) fn fingerprint(stat: &Stat) -> u32 {
    let numbers = [stat.size_bytes, stat.modified.0 as u64, stat.modified.1.into()];
    xxh3_64(numbers.as_bytes()) as u32 & EVIDENCE | 0b100
}

/// For a record's `offset`. It grows with the size, and is exact up to 512 KB.
pub(crate) fn rough_size(size_bytes: u64) -> u32 {
    (((size_bytes as f64).to_bits() >> 34) as u32) << 3
}

/// One transaction's mark on the files that it writes.
#[derive(Clone, Copy)]
pub(crate) struct Stamp<'r> {
    root: &'r Root,
    bits: u32,
}

impl<'r> Stamp<'r> {
    pub fn of(root: &'r Root, xid: u64) -> Self {
        let hash = xxh3_64_with_seed(xid.as_bytes(), root.store.salt()) as u32;
        // Odd, unlike the times that archives and coarse clocks give.
        Self { root, bits: hash & STAMP_BITS | 1 }
    }

    /// Whether the file's times have room for it.
    pub fn fits(&self, stat: &Stat) -> bool {
        let is_fine = |time: u64| !time.is_multiple_of(100);
        let home = &self.root.home.1;
        is_fine(stat.changed) || self.root.is_near(stat) && !home.changed.is_multiple_of(SECOND)
    }

    pub fn is_on(&self, stat: &Stat) -> bool {
        stat.modified.1 & STAMP_BITS == self.bits
    }

    /// Stamps a file, and gives its stat with the new time.
    pub fn put(&self, (dir, name): (Fd, &[u8]), stat: &Stat) -> Io<Stat> {
        if !self.fits(stat) {
            return Ok(*stat);
        }
        let now = self.root.disk.now();
        let (seconds, fraction) = ((now / SECOND) as i64, (now % SECOND) as u32);
        let modified = match fraction + (self.bits.wrapping_sub(fraction) & STAMP_BITS) {
            fraction if u64::from(fraction) < SECOND => (seconds, fraction),
            _ => (seconds + 1, self.bits),
        };
        self.root.disk.change(dir, name, Change::Modified(modified))?;
        Ok(Stat { modified, ..*stat })
    }
}

/// Runs writes in place, and then `set_time` even if they fail, so that they are known for the
/// store's own wherever its process is killed.
pub(crate) fn writing(
    root: &Root,
    stat: &Stat,
    write: impl FnOnce() -> Io<()>,
    set_time: impl FnOnce(bool) -> Io<()>,
) -> Io<()> {
    let underway = root.store.writes().begin(keys::inode(root, stat), root.disk.now());
    let written = write();
    written.and(set_time(written.is_ok()).map(|()| underway.end()))
}

/// What a crash may have done to the files of one record.
#[derive(Clone, Copy)]
pub(crate) struct Doubt<'r> {
    pub root: &'r Root,
    pub xid: u64,
    /// The record is from before the root was copied.
    pub is_copy: bool,
}

impl<'r> Doubt<'r> {
    pub fn stamp(&self) -> Stamp<'r> {
        Stamp::of(self.root, self.xid)
    }

    /// When the root was copied, or 0.
    pub fn copied(&self) -> u64 {
        match (self.is_copy, self.root.born) {
            (false, _) => 0,
            (true, 0) => u64::MAX,
            (true, born) => born,
        }
    }

    /// Whether the file has that time. Some archives keep only whole seconds.
    pub fn has_time(&self, stat: &Stat, time: Time) -> bool {
        stat.modified == time || self.is_copy && stat.modified == (time.0, 0)
    }

    pub fn has_fingerprint(&self, stat: &Stat, logged: u32) -> bool {
        let is_archived = stat.modified.1 == 0 && nanoseconds(stat.modified) < self.copied();
        fingerprint(stat) == logged || is_archived
    }

    /// Whether the file's time may be that of a write whose stamp was lost, if the file once had the
    /// time `earlier`, itself perhaps a stamp. A restored backup has an older one.
    pub fn may_lack_stamp(&self, stat: &Stat, earlier: u64) -> bool {
        let (writes, time) = (self.root.store.writes(), nanoseconds(stat.modified));
        let loss = writes.losses_of(self.xid).of_unprepared;
        let lost_until = loss.max(self.copied());
        let unended = writes.unended(keys::inode(self.root, stat));
        // The loss took the change that gave it `earlier` too.
        stat.changed <= loss.min(earlier.saturating_add(TICK))
            || (earlier.saturating_sub(STAMP_BITS.into())..=lost_until).contains(&time)
            || unended.contains(&time)
            || stat.changed == time && time <= *unended.end()
    }

    /// Whether something has cut an original since it had that [`rough_size`]. One that has grown, or
    /// changed in place, is at work for a program that has it open.
    pub fn was_cut(&self, stat: &Stat, size: u32) -> bool {
        let lost_until = self.root.store.writes().losses_of(self.xid).of_anyone.max(self.copied());
        rough_size(stat.size_bytes) < size && nanoseconds(stat.modified) > lost_until
    }
}
