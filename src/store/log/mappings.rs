//! This process's mappings of the log: a small cache, so that its address space stays bounded.
//!
//! Threads read records without the store's mutex, so a mapping that is pushed out is unmapped
//! only after every reader that could have seen it has left its epoch.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use crossbeam_epoch::{Atomic, Guard, Owned};

use crate::os::error::{Doing, Result};
use crate::os::file::{File, Mapping};

const CACHED: usize = 16;

struct Mapped {
    extent: u32,
    mapping: Mapping,
}

#[derive(Default)]
pub(super) struct Mappings([Atomic<Mapped>; CACHED]);

impl Mappings {
    /// The first byte of an extent, valid while `guard` lives.
    #[inline]
    pub fn get(&self, log: &File, extent: u32, size_bytes: u64, guard: &Guard) -> Result<*mut u8> {
        let place = &self.0[extent as usize % CACHED];
        // SAFETY: an entry is destroyed only after the guards that could have loaded it are gone.
        match unsafe { place.load(Acquire, guard).as_ref() } {
            Some(mapped) if mapped.extent == extent => Ok(mapped.mapping.base()),
            _ => Self::replace(place, log, extent, size_bytes, guard),
        }
    }

    #[cold]
    fn replace(
        place: &Atomic<Mapped>,
        log: &File,
        extent: u32,
        size_bytes: u64,
        guard: &Guard,
    ) -> Result<*mut u8> {
        let mapping =
            log.map(u64::from(extent) * size_bytes, size_bytes as usize).doing("mapping", "log")?;
        let base = mapping.base();
        let old = place.swap(Owned::new(Mapped { extent, mapping }), AcqRel, guard);
        if !old.is_null() {
            // SAFETY: the swap unlinked it, so only readers that are pinned now can hold it.
            unsafe { guard.defer_destroy(old) };
            guard.flush();
        }
        Ok(base)
    }
}

impl Drop for Mappings {
    fn drop(&mut self) {
        for place in &self.0 {
            // SAFETY: `&mut self` shows that no reader is left.
            drop(unsafe { place.load(Relaxed, crossbeam_epoch::unprotected()).try_into_owned() });
        }
    }
}
