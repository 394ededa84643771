//! A file's bytes: what the cache shows, what the disk holds, and each version in between.

use std::ptr::{self, NonNull};
use std::slice;
use std::sync::Mutex;

use fastrand::Rng;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

pub const SECTOR_BYTES: usize = 512;
/// No mapping may reach further into a file.
const PINNED_BYTES: usize = 256 << 20;

/// Zeroed address space for a mapped file. Reused, because page faults would dominate a crash.
struct Pinned {
    base: NonNull<u8>,
    length: usize,
}

// SAFETY: it owns its memory.
unsafe impl Send for Pinned {}

static SPARE: Mutex<Vec<Pinned>> = Mutex::new(Vec::new());

enum Cache {
    Heap(Vec<u8>),
    Pinned(Pinned),
}

impl Cache {
    fn bytes(&mut self) -> &mut [u8] {
        match self {
            Self::Heap(bytes) => bytes,
            // SAFETY: the length is within the reservation, and the store is inside a call to us.
            Self::Pinned(pinned) => unsafe {
                slice::from_raw_parts_mut(pinned.base.as_ptr(), pinned.length)
            },
        }
    }

    fn resize(&mut self, length: usize) {
        assert!(length <= PINNED_BYTES);
        self.bytes().get_mut(length..).unwrap_or_default().fill(0);
        match self {
            Self::Heap(bytes) => bytes.resize(length, 0),
            Self::Pinned(pinned) => pinned.length = length,
        }
    }
}

impl Drop for Cache {
    fn drop(&mut self) {
        if let Self::Pinned(Pinned { base, .. }) = *self {
            self.resize(0);
            SPARE.lock().unwrap().push(Pinned { base, length: 0 });
        }
    }
}

#[derive(Clone, Default)]
struct History {
    durable: Vec<u8>,
    /// The cache, when it was last looked at.
    seen: Vec<u8>,
    /// Unsynced versions of sectors, oldest first.
    sectors: Vec<(usize, [u8; SECTOR_BYTES])>,
    sizes: Vec<usize>,
}

pub struct Contents {
    cache: Cache,
    /// `None` while the disk is the same as the cache.
    history: Option<History>,
}

fn put_sector(file: &mut [u8], (sector, bytes): &(usize, [u8; SECTOR_BYTES])) {
    let place = file.get_mut(sector * SECTOR_BYTES..).unwrap_or_default();
    let length = place.len().min(SECTOR_BYTES);
    place[..length].copy_from_slice(&bytes[..length]);
}

fn sector_of(file: &[u8], sector: usize) -> (usize, [u8; SECTOR_BYTES]) {
    let (mut bytes, from) =
        ([0; SECTOR_BYTES], file.get(sector * SECTOR_BYTES..).unwrap_or_default());
    let length = from.len().min(SECTOR_BYTES);
    bytes[..length].copy_from_slice(&from[..length]);
    (sector, bytes)
}

impl Contents {
    pub fn new(bytes: Vec<u8>) -> Self {
        Self { cache: Cache::Heap(bytes), history: None }
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        self.cache.bytes()
    }

    /// Keeps track of changes from here on. Without it, they count as durable at once.
    pub fn track(&mut self) {
        if self.history.is_none() {
            let bytes = self.cache.bytes().to_vec();
            self.history =
                Some(History { durable: bytes.clone(), seen: bytes, ..History::default() });
        }
    }

    pub fn map(&mut self, offset: usize, size_bytes: usize) -> NonNull<u8> {
        assert!(offset + size_bytes <= PINNED_BYTES);
        if let Cache::Heap(bytes) = &mut self.cache {
            let bytes = std::mem::take(bytes);
            self.cache = Cache::Pinned(SPARE.lock().unwrap().pop().unwrap_or_else(|| {
                let (access, flags) =
                    (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE);
                // SAFETY: the kernel chooses the address.
                let base = unsafe { mmap_anonymous(ptr::null_mut(), PINNED_BYTES, access, flags) };
                Pinned { base: NonNull::new(base.unwrap().cast()).unwrap(), length: 0 }
            }));
            self.cache.resize(bytes.len());
            self.cache.bytes().copy_from_slice(&bytes);
        }
        NonNull::new(self.cache.bytes().as_mut_ptr().wrapping_add(offset)).unwrap()
    }

    /// Notices what was written through a mapping.
    pub fn observe(&mut self) {
        let (Cache::Pinned(_), Some(history)) = (&self.cache, &mut self.history) else { return };
        let cache = self.cache.bytes();
        if *cache != *history.seen {
            let pairs = cache.chunks(SECTOR_BYTES).zip(history.seen.chunks_mut(SECTOR_BYTES));
            for (sector, (now, seen)) in pairs.enumerate().filter(|(_, (now, seen))| now != seen) {
                seen.copy_from_slice(now);
                history.sectors.push(sector_of(cache, sector));
            }
        }
    }

    fn dirty(&mut self, start: usize, end: usize) {
        let (cache, Some(history)) = (self.cache.bytes(), &mut self.history) else { return };
        for sector in start / SECTOR_BYTES..end.div_ceil(SECTOR_BYTES) {
            let version = sector_of(cache, sector);
            put_sector(&mut history.seen, &version);
            history.sectors.push(version);
        }
    }

    pub fn resize(&mut self, length: usize) {
        let before = self.bytes().len();
        self.cache.resize(length);
        if let Some(history) = &mut self.history {
            history.seen.resize(length, 0);
            history.sizes.push(length);
        }
        if length < before {
            self.dirty(length, before);
        }
    }

    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        if bytes.is_empty() {
            return;
        }
        if self.bytes().len() < offset + bytes.len() {
            self.resize(offset + bytes.len());
        }
        self.bytes()[offset..][..bytes.len()].copy_from_slice(bytes);
        self.dirty(offset, offset + bytes.len());
    }

    /// Every dirty sector becomes clean, and reaches the disk if `is_written` says so.
    pub fn sync(&mut self, mut is_written: impl FnMut() -> bool) {
        let (cache, Some(history)) = (self.cache.bytes(), &mut self.history) else { return };
        history.durable.resize(cache.len(), 0);
        history.sizes.clear();
        for version in history.sectors.drain(..).filter(|_| is_written()) {
            put_sector(&mut history.durable, &version);
        }
    }

    pub fn after_kill(&mut self) -> Self {
        Self { cache: Cache::Heap(self.bytes().to_vec()), history: self.history.clone() }
    }

    /// Each unsynced version survives with the given chance, and the newest survivor shows.
    pub fn after_power_cut(&mut self, rng: &mut Rng, chance: f32) -> Self {
        let Some(history) = &self.history else { return self.after_kill() };
        let mut bytes = history.durable.clone();
        let size = history.sizes.iter().rfind(|_| rng.f32() < chance);
        bytes.resize(size.copied().unwrap_or(bytes.len()), 0);
        history
            .sectors
            .iter()
            .filter(|_| rng.f32() < chance)
            .for_each(|version| put_sector(&mut bytes, version));
        Self::new(bytes)
    }
}
