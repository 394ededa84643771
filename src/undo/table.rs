//! The table at the front of a recoverable log: one entry for each unfinished transaction.
//!
//! 1. An entry changes by one store, to `head` or to `marks`, so a kill never tears it. The check
//!    of its new contents is written first, beside the check of the old.
//! 2. What is not checked is made again by recovery, and means nothing after a crash.
//! 3. Only the log's one writer changes an entry. The fields are atomic for its readers' sake.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicU32, AtomicU64, compiler_fence};

use static_assertions::assert_eq_size;
use xxhash_rust::xxh3::xxh3_64;
use zerocopy::IntoBytes;

use super::tracker::Transaction;

/// The `head` of an entry that holds no transaction.
const FREE: u64 = u64::MAX;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Open = 1,
    Aborted = 2,
    /// Left by a crash. The host may know from elsewhere that it committed.
    Found = 3,
}

#[repr(C)]
pub(super) struct Entry {
    xid: AtomicU64,
    /// No record of the transaction lies before this.
    first: AtomicU64,
    /// No record above this is pending; 0 if none is.
    head: AtomicU64,
    /// The newest mark, which names a record below the head that is settled, or 0.
    marks: AtomicU64,
    checks: [AtomicU64; 2],
    /// 0 while the entry is free.
    pub ticket: AtomicU64,
    phase: AtomicU32,
    pub next_free: AtomicU32,
    /// The low bits of its newest positions, in a ring, and how many it has had.
    recent: [AtomicU32; 15],
    written: AtomicU32,
}

assert_eq_size!(Entry, [u8; 128]);

impl Entry {
    pub fn xid(&self) -> u64 {
        self.xid.load(Relaxed)
    }

    pub fn first(&self) -> u64 {
        self.first.load(Relaxed)
    }

    pub fn head(&self) -> u64 {
        self.head.load(Acquire)
    }

    pub fn marks(&self) -> u64 {
        self.marks.load(Relaxed)
    }

    pub fn is_free(&self) -> bool {
        self.head() == FREE
    }

    pub fn has_records(&self) -> bool {
        !matches!(self.head(), 0 | FREE)
    }

    pub fn transaction(&self) -> Transaction {
        Transaction(self.ticket.load(Relaxed))
    }

    pub fn is_in(&self, phase: Phase) -> bool {
        self.phase.load(Relaxed) == phase as u32
    }

    pub fn enter(&self, phase: Phase) {
        self.phase.store(phase as u32, Relaxed);
    }

    pub fn is_sound(&self) -> bool {
        let check = self.check(self.head(), self.marks());
        self.checks.iter().any(|held| held.load(Relaxed) == check)
    }

    /// Takes a free entry.
    pub fn begin(&self, xid: u64, first: u64) {
        self.xid.store(xid, Relaxed);
        self.first.store(first, Relaxed);
        self.marks.store(0, Relaxed);
        self.written.store(0, Relaxed);
        self.set_head(0);
    }

    /// The hint for its next record, at `position`: how far back the oldest recent one lies.
    #[inline]
    pub fn hint(&self, position: u64) -> u32 {
        let written = self.written.load(Relaxed);
        let oldest = &self.recent[written as usize % self.recent.len()];
        let distance = (position as u32).wrapping_sub(oldest.load(Relaxed));
        oldest.store(position as u32, Relaxed);
        self.written.store(written.wrapping_add(1), Relaxed);
        if (written as usize) < self.recent.len() { 0 } else { distance }
    }

    pub fn end(&self) {
        self.set_head(FREE);
        self.ticket.store(0, Relaxed);
    }

    #[inline]
    pub fn set_head(&self, head: u64) {
        self.announce(self.check(head, self.marks()));
        self.head.store(head, Release);
        // Or the host's next change to a page could be compiled to come first.
        compiler_fence(SeqCst);
    }

    pub fn set_marks(&self, marks: u64) {
        self.announce(self.check(self.head(), marks));
        self.marks.store(marks, Release);
        compiler_fence(SeqCst);
    }

    #[inline]
    fn announce(&self, check: u64) {
        let first_is_current =
            self.checks[0].load(Relaxed) == self.check(self.head(), self.marks());
        self.checks[usize::from(first_is_current)].store(check, Relaxed);
    }

    #[inline]
    fn check(&self, head: u64, marks: u64) -> u64 {
        let words = if head == FREE { [FREE; 4] } else { [self.xid(), self.first(), head, marks] };
        xxh3_64(words.as_bytes())
    }
}
