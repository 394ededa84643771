//! The memory that a store's processes share: the file `shared`.
//!
//! None of it is trusted across opens. The first process to open the store builds it again from a
//! checkpoint and the log, so its layout is no part of the disk format.

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::MAX_PROCESSES;
use super::error::{Error, Result};
use super::options::Geometry;
use crate::ErrorKind;
use crate::prepared::Table;
use crate::undo::key_index::{Chain, Covered};

/// Processes with different layouts cannot have the store open together.
pub(super) const LAYOUT: u64 = u64::from_le_bytes(*b"RSCDshm1");

/// Lock order: `files`, `checkpoint`, `sync`, `mutex`.
#[repr(C, align(64))]
pub(crate) struct Control {
    pub(super) layout: AtomicU64,
    pub(super) salt: AtomicU64,
    /// The position after the last whole record. One store publishes a record.
    pub(super) end: AtomicU64,
    /// Set from a failed sync until an open has written everything again.
    pub(super) failed: AtomicU32,
    /// How many syncs have failed. A handle that has seen this change refuses writes.
    pub(super) failures: AtomicU32,
    pub(super) synced: AtomicU64,
    pub(super) geometry: UnsafeCell<Geometry>,
    pub(super) is_power: AtomicU32,
    /// Counts the times that keys of file records became free.
    pub(crate) releases: AtomicU64,
    /// Set while `.rescind` may hold files of transactions that have ended.
    pub(crate) has_leftovers: AtomicU32,
    pub(super) syncs: AtomicU64,
    pub(super) records_read: AtomicU64,
    pub(crate) files: Mutex,
    pub(super) checkpoint: Mutex,
    pub(super) sync: Mutex,
    /// Guards `state` and everything after it, the key index and the end of the log.
    pub(super) mutex: Mutex,
    pub(super) state: UnsafeCell<State>,
}

#[repr(C)]
pub(super) struct State {
    /// The last holder of the mutex died or panicked, perhaps halfway through a record.
    pub needs_repair: u32,
    pub slots_in_use: u32,
    /// No slot below this one is free.
    pub lowest_free: u32,
    pub drain_turn: u32,
    pub next_sequence: u64,

    /// How many segments the log file has room for.
    pub extents: u32,
    /// At least this many of them are free.
    pub free_extents: u32,
    /// The log space promised to marks.
    pub reserved_bytes: u64,
    /// Recovery reads the log from here on.
    pub keep_from: u64,
    pub next_hint: u64,
    pub covered: Covered,
    /// Both copies of the checkpoint are known to be whole and on the disk.
    pub copies_agree: u32,

    pub levels: u32,
    pub depth: u32,
    pub has_table: u32,

    pub applied: u64,
    pub skipped: u64,
    pub log_bytes: u64,

    /// A guess at the extent of each segment, by the low bits of its number.
    pub extent_guesses: [u16; 256],
    /// Which process numbers were taken and not given back.
    pub processes: [u8; MAX_PROCESSES],
}

pub(super) const FREE: u32 = 0;
pub(super) const OPEN: u32 = 1;
pub(super) const PREPARED: u32 = 2;
pub(super) const ABORTED: u32 = 3;
/// The commit record is written; the keys are free once it is durable.
pub(super) const COMMITTED: u32 = 4;

/// A transaction's two chains. They share no keys, so each is undone without the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Family {
    Host = 0,
    Files = 1,
}

impl Family {
    /// The family of the chain with this index.
    pub(super) fn of(chain: usize) -> Self {
        if chain.is_multiple_of(2) { Self::Host } else { Self::Files }
    }
}

/// One unfinished transaction. The slots together are the aborted map.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Slot {
    /// A sequence number, with the slot's index in the low 16 bits.
    pub xid: u64,
    pub phase: u32,
    /// The process that has it open.
    pub owner: u32,
    /// The position of its first record of any kind, or 0.
    pub began: u64,
    /// The position of its prepare record.
    pub prepare: u64,
    /// The end of its latest decision, which must be durable before anyone acts on it.
    pub decided: u64,
    /// It may have files in `.rescind`.
    pub keeps_files: u32,
    pub undoing: [Undoing; 2],
}

/// How far the undoing of one chain has come.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Undoing {
    pub reserved_bytes: u64,
    /// A mark that is in the log and not yet in the key index, or 0.
    pub mark: u64,
    /// The process that is applying the chain's records, or 0.
    pub lessee: u32,
    /// A process that is waiting for the lease, or 0. The drain gives way to it.
    pub waiter: u32,
    /// Where a pass that has met a failure goes on, or 0.
    pub resume: u64,
    /// A whole pass left records pending, so only an explicit drain tries again.
    pub stuck: u32,
    pub gaps: Gaps,
}

/// A filter over the keys that were settled out of turn. The drain asks the key index only about
/// those that pass, and so is spared a cache miss for each record.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Gaps([u64; 8]);

impl Gaps {
    pub const ANY_KEY: Self = Self([u64::MAX; 8]);

    #[inline]
    fn place(key: u64) -> (usize, u64) {
        let bit = key.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 55;
        (bit as usize / 64, 1 << (bit % 64))
    }

    pub fn add(&mut self, key: u64) {
        let (word, bit) = Self::place(key);
        self.0[word] |= bit;
    }

    #[inline]
    pub fn may_hold(&self, key: u64) -> bool {
        let (word, bit) = Self::place(key);
        self.0[word] & bit != 0
    }
}

/// Where the parts of the file lie.
#[derive(Clone, Copy)]
pub(super) struct Offsets {
    pub slots: usize,
    pub chains: usize,
    pub table: usize,
    pub table_bytes: usize,
    /// The segment table, which grows.
    pub rows: usize,
    /// A row is the segment's number, its length, and a bit for each slot that wrote in it.
    pub row_words: usize,
}

impl Offsets {
    pub fn new(geometry: &Geometry) -> Result<Self> {
        let transactions = geometry.transactions as usize;
        let slots = size_of::<Control>();
        let chains = slots + transactions * size_of::<Slot>();
        let table = (chains + 2 * transactions * size_of::<Chain>()).next_multiple_of(64);
        let table_bytes = Table::size(transactions as _)?;
        let rows = (table + table_bytes).next_multiple_of(64);
        Ok(Self {
            slots,
            chains,
            table,
            table_bytes,
            rows,
            row_words: 2 + transactions.div_ceil(64),
        })
    }

    pub fn size_bytes(&self, extents: u32) -> usize {
        self.rows + 8 * self.row_words * extents as usize
    }
}

/// A mutex between processes that survives the death of its holder.
#[repr(C, align(64))]
pub(crate) struct Mutex(UnsafeCell<libc::pthread_mutex_t>);

pub(crate) struct Held<'a> {
    mutex: &'a Mutex,
    pub(super) holder_died: bool,
}

impl Mutex {
    /// # Safety
    /// No one else is using the mutex.
    pub(super) unsafe fn init(&self) -> Result<()> {
        let mut attributes = MaybeUninit::uninit();
        let attributes = attributes.as_mut_ptr();
        // SAFETY: the attributes are initialised first, and the caller vouches for the mutex.
        let failed = unsafe {
            libc::pthread_mutexattr_init(attributes)
                | libc::pthread_mutexattr_setpshared(attributes, libc::PTHREAD_PROCESS_SHARED)
                | libc::pthread_mutexattr_setrobust(attributes, libc::PTHREAD_MUTEX_ROBUST)
                | libc::pthread_mutex_init(self.0.get(), attributes)
                | libc::pthread_mutexattr_destroy(attributes)
        };
        match failed {
            0 => Ok(()),
            _ => Err(Error::new(ErrorKind::Unsupported, "the system has no robust shared mutexes")),
        }
    }

    #[inline]
    pub fn lock(&self) -> Result<Held<'_>> {
        // SAFETY: the first process to open the store initialised the mutex.
        self.held(unsafe { libc::pthread_mutex_lock(self.0.get()) })
    }

    pub(super) fn try_lock(&self) -> Result<Option<Held<'_>>> {
        // SAFETY: as in `lock`.
        match unsafe { libc::pthread_mutex_trylock(self.0.get()) } {
            libc::EBUSY => Ok(None),
            code => self.held(code).map(Some),
        }
    }

    #[inline]
    fn held(&self, code: i32) -> Result<Held<'_>> {
        match code {
            0 | libc::EOWNERDEAD => Ok(Held { mutex: self, holder_died: code != 0 }),
            _ => Err(Error::new(ErrorKind::Damaged, "the store's shared memory was overwritten")),
        }
    }
}

impl Drop for Held<'_> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: this thread holds the mutex: a `Held` is not `Send`, since `Mutex` is not `Sync`.
        unsafe {
            if self.holder_died {
                libc::pthread_mutex_consistent(self.mutex.0.get());
            }
            libc::pthread_mutex_unlock(self.mutex.0.get());
        }
    }
}
