//! One process's attachment to a store, and the view that its mutex gives.

use std::boxed::Box;
use std::cell::UnsafeCell;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::vec::Vec;

use super::builtin::Builtin;
use super::disk::{Disk, Fd, File, Mapping, Reach};
use super::error::{Doing, Error, Result};
use super::mappings::Mappings;
use super::options::Geometry;
use super::presence::Presence;
use super::shared::{Control, Held, Offsets, Slot, State};
use super::worker::Queue;
use crate::undo::key_index::Chain;
use crate::{ErrorKind, Line};

const SYNC_FAILED: &str = "a sync failed, so the outcome is unknown until the store is reopened";

pub(crate) struct Engine {
    pub(crate) disk: Arc<dyn Disk>,
    pub(crate) root: File,
    pub(crate) root_path: Vec<u8>,
    /// `ROOT/.rescind`.
    pub(crate) home: File,
    pub(crate) builtin: Box<dyn Builtin>,
    pub(crate) device: u64,
    pub(crate) home_inode: u64,
    pub(crate) log_born: u64,
    pub(crate) salt: u64,
    pub(crate) geometry: Geometry,
    pub(crate) is_power: bool,
    pub(super) is_inspecting: bool,
    /// The boot and the mount that this process sees.
    pub(super) machine: [u64; 2],
    pub(super) log: File,
    pub(super) index: File,
    pub(super) hint: File,
    pub(super) backing: Backing,
    pub(super) offsets: Offsets,
    pub(super) mappings: Mappings,
    /// Guarded by the shared mutex.
    pub(super) views: UnsafeCell<Views>,
    pub(super) queue: Queue,
    /// This process's number; 0 until it has joined.
    pub(super) process: u32,
    pub(super) failures_seen: u32,
    /// Last, so that the locks outlive everything else.
    pub(super) presence: Presence,
}

// SAFETY: `views` and the shared memory are reached only under the shared mutex, or are atomic.
unsafe impl Sync for Engine {}
// SAFETY: nothing in an engine belongs to one thread.
unsafe impl Send for Engine {}

/// Where the shared memory is.
pub(super) enum Backing {
    Shared {
        file: File,
        fixed: Mapping,
    },
    /// For inspecting a store that no one has open. Never resized.
    Private(Box<[UnsafeCell<Line>]>),
}

/// Mappings of the files that grow.
#[derive(Default)]
pub(super) struct Views {
    pub shared: Option<Mapping>,
    pub index: Option<Mapping>,
    pub extents: u32,
    pub levels: u32,
    /// `Shape::buckets(levels)`.
    pub buckets: usize,
    /// Records change the chains and not the key index, which is unusable or not to be touched.
    pub skip_index: bool,
}

impl Engine {
    #[inline]
    pub(super) fn shared_base(&self) -> *mut u8 {
        match &self.backing {
            Backing::Shared { fixed, .. } => fixed.base(),
            Backing::Private(lines) => UnsafeCell::raw_get(lines.as_ptr()).cast(),
        }
    }

    #[inline]
    pub(crate) fn control(&self) -> &Control {
        // SAFETY: the memory starts with a `Control`, whose fields are all atomics or cells.
        unsafe { &*self.shared_base().cast() }
    }

    #[inline]
    pub(crate) fn check_process(&self) -> Result<()> {
        match self.presence.is_forked() {
            true => Err(Error::new(
                ErrorKind::Forked,
                "the store was opened before a fork; open it again",
            )),
            false => Ok(()),
        }
    }

    #[inline]
    pub(crate) fn check_writable(&self) -> Result<()> {
        self.check_process()?;
        if self.is_inspecting {
            return Err(Error::new(ErrorKind::State, "the store is open only to inspect"));
        }
        match self.control().failures.load(Relaxed) == self.failures_seen {
            true => Ok(()),
            false => Err(ErrorKind::ReopenNeeded.into()),
        }
    }

    #[inline(always)]
    pub(super) fn lock(&self) -> Result<Locked<'_>> {
        self.check_process()?;
        let held = self.control().mutex.lock()?;
        // SAFETY: the mutex guards both, and `Locked` holds it for as long as it holds them.
        let (state, views) = unsafe { (&mut *self.control().state.get(), &mut *self.views.get()) };
        state.needs_repair |= u32::from(held.holder_died);
        let mut locked = Locked { engine: self, state, views, _held: held };
        if locked.views.extents < locked.state.extents {
            locked.map_rows(locked.state.extents)?;
        }
        if locked.views.levels != locked.state.levels {
            locked.map_index()?;
        }
        if locked.state.needs_repair != 0 && !self.is_inspecting {
            locked.repair()?;
        }
        Ok(locked)
    }

    #[inline]
    pub(crate) fn end(&self) -> u64 {
        self.control().end.load(Acquire)
    }

    #[inline]
    pub(super) fn is_durable(&self, position: u64) -> bool {
        !self.is_power || self.control().synced.load(Acquire) >= position
    }

    /// Makes the log durable up to `position`. Callers that arrive during a sync share the next.
    #[inline]
    pub(crate) fn flush(&self, position: u64) -> Result<()> {
        if self.is_durable(position) {
            return Ok(());
        }
        self.check_process()?;
        let _one_at_a_time = self.control().sync.lock()?;
        if self.is_durable(position) {
            return Ok(());
        }
        self.check_writable().map_err(|error| match error.kind() {
            // The record is in the log, and the next open may yet make it durable.
            ErrorKind::ReopenNeeded => Error::new(ErrorKind::OutcomeUnknown, SYNC_FAILED),
            _ => error,
        })?;
        let end = self.end();
        self.sync(self.log.fd, Reach::Data).map_err(|error| error.in_file(".rescind/log"))?;
        self.control().synced.store(end, Release);
        Ok(())
    }

    /// Every sync goes through here, so that none is retried as though nothing was lost.
    pub(crate) fn sync(&self, fd: Fd, reach: Reach) -> Result<()> {
        let control = self.control();
        control.syncs.fetch_add(1, Relaxed);
        self.disk.sync(fd, reach).map_err(|errno| {
            control.failed.store(1, SeqCst);
            control.failures.fetch_add(1, SeqCst);
            Error::new(ErrorKind::OutcomeUnknown, SYNC_FAILED).with_errno(errno)
        })
    }
}

/// The shared state, under its mutex. Nothing syncs while one of these lives.
pub(super) struct Locked<'e> {
    pub engine: &'e Engine,
    pub state: &'e mut State,
    pub views: &'e mut Views,
    _held: Held<'e>,
}

impl Locked<'_> {
    /// The slots that have ever been used.
    #[inline]
    pub fn slots(&mut self) -> &mut [Slot] {
        // SAFETY: the array lies there, valid for any bytes, and the mutex makes it ours.
        unsafe {
            let first = self.engine.shared_base().add(self.engine.offsets.slots);
            slice::from_raw_parts_mut(first.cast(), self.state.slots_in_use as usize)
        }
    }

    /// Two for each slot, in the order of `Family`.
    #[inline]
    pub fn chains(&mut self) -> &mut [Chain] {
        // SAFETY: as in `slots`.
        unsafe {
            slice::from_raw_parts_mut(self.first_chain(), 2 * self.state.slots_in_use as usize)
        }
    }

    #[inline]
    pub fn first_chain(&self) -> *mut Chain {
        self.engine.shared_base().wrapping_add(self.engine.offsets.chains).cast()
    }

    /// The row of an extent below `state.extents`.
    #[inline]
    pub fn row(&mut self, extent: u32) -> &mut [u64] {
        assert!(extent < self.views.extents);
        let Offsets { rows, row_words, .. } = self.engine.offsets;
        let base = self.views.shared.as_ref().map_or(self.engine.shared_base(), Mapping::base);
        // SAFETY: `map_rows` mapped this many rows, and the mutex makes them ours.
        unsafe {
            let first = base.add(rows).cast::<u64>().add(row_words * extent as usize);
            slice::from_raw_parts_mut(first, row_words)
        }
    }

    /// Maps at least `extents` rows of the segment table.
    pub fn map_rows(&mut self, extents: u32) -> Result<()> {
        let wanted = self.engine.offsets.size_bytes(extents);
        let mapped = self.views.shared.as_ref().map_or(0, |mapping| mapping.size_bytes);
        match &self.engine.backing {
            Backing::Shared { fixed, .. } if wanted <= fixed.size_bytes.max(mapped) => {}
            Backing::Shared { file, .. } => {
                let roomy = self.engine.offsets.size_bytes(2 * extents);
                self.views.shared = Some(file.map(0, roomy).doing("mapping", "shared")?);
            }
            Backing::Private(lines) if wanted <= size_of_val(&**lines) => {}
            Backing::Private(_) => {
                return Err(Error::new(ErrorKind::Damaged, "the log is shorter than it was"));
            }
        }
        self.views.extents = self.views.extents.max(extents);
        Ok(())
    }
}

impl Drop for Locked<'_> {
    #[inline]
    fn drop(&mut self) {
        self.state.needs_repair |= u32::from(std::thread::panicking());
    }
}
