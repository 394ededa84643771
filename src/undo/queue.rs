//! The short queue between checking a record and applying it.
//!
//! As a record enters, its page starts on its way from memory, and has come by the time that the
//! record leaves. So misses in the log overlap misses in the pages.
//! 1. Records leave in the order that they entered.
//! 2. No page is locked while any other callback runs.

use core::mem::MaybeUninit;
use core::{ptr, slice};

use super::host::{Host, Progress, Stopped};
use super::page::BEYOND;
use super::record::{HEADER_BYTES, Image, KIND_PAGE_IMAGE, Record};
use crate::Error;
use crate::prefetch::prefetch;

const SLOTS: usize = 32;
/// Records enter and leave about this many at a time.
const STEP: usize = 16;
/// A record of this size is applied once the next has been checked, while it is still in the cache.
pub(super) const LARGE_BYTES: u32 = 1024;

/// Why no more records entered.
pub(super) enum Stop<E> {
    /// At a record that did not enter. Those in the queue are good.
    Log(Error),
    /// At the oldest record in the queue.
    Host(E),
}

#[derive(Clone, Copy)]
pub(super) struct Slot {
    /// A checked record. Any other kind than an image has only a header.
    image: *const Image,
    position: u64,
    chain: usize,
}

/// Apart from the queue, or the compiler would clear them along with its counters.
pub(super) type Slots = MaybeUninit<[Slot; SLOTS]>;

pub(super) struct Queue<'q> {
    slots: &'q mut Slots,
    entered: usize,
    applied: usize,
    /// Where the newest large image goes.
    destination: *const u8,
}

impl<'q> Queue<'q> {
    #[inline(always)]
    pub fn new(slots: &'q mut Slots) -> Self {
        Self { slots, entered: 0, applied: 0, destination: ptr::null() }
    }

    /// What to fetch while the next large record is checked.
    pub fn destination(&self) -> *const u8 {
        self.destination
    }

    /// The chain and position of each record that was not applied, oldest first.
    pub fn left(&self) -> impl DoubleEndedIterator<Item = (usize, u64)> {
        let slots = (self.applied..self.entered).map(|number| self.slot(number));
        slots.map(|slot| (slot.chain, slot.position))
    }

    /// Returns how many records may enter now: at least 1.
    #[inline(always)]
    pub fn make_room<H: Host>(&mut self, host: &mut H) -> Result<usize, Stop<H::Error>> {
        if self.entered - self.applied == SLOTS {
            self.apply_until(SLOTS - STEP, host).map_err(Stop::Host)?;
        }
        Ok(SLOTS - (self.entered - self.applied))
    }

    /// # Safety
    /// `make_room` has made room. The image at `position` has been checked, is not large, and stays
    /// as it is while the queue lives.
    #[inline(always)]
    pub unsafe fn push_image<H: Host>(
        &mut self,
        image: *const Image,
        position: u64,
        chain: usize,
        host: &mut H,
    ) {
        self.enter(Slot { image, position, chain });
        // SAFETY: the caller vouches for it.
        let Image { header, page } = unsafe { &*image };
        let to = host.locate(*page);
        if !to.is_null() {
            let to = to.wrapping_add(header.offset as usize);
            let last = (header.size_bytes as usize).wrapping_sub(size_of::<Image>() + 1);
            [0, last / 2, last].into_iter().for_each(|at| prefetch(to.wrapping_add(at)));
        }
    }

    /// # Safety
    /// `make_room` has made room, and the record's bytes stay as they are while the queue lives.
    pub unsafe fn push<H: Host>(
        &mut self,
        record: &Record<'_>,
        chain: usize,
        host: &mut H,
    ) -> Result<(), Stop<H::Error>> {
        let (image, position) =
            (record.keys.wrapping_byte_sub(HEADER_BYTES).cast(), record.position);
        match record.page() {
            Some(_) if !record.links().is_empty() => {
                return Err(Stop::Log(Error::damaged("an image has a store's links", position)));
            }
            // SAFETY: the caller vouches for the room and the bytes.
            Some(_) if record.payload_bytes < LARGE_BYTES => unsafe {
                self.push_image(image, position, chain, host);
            },
            Some(page) => {
                self.enter(Slot { image, position, chain });
                let to = host.locate(page);
                self.destination =
                    if to.is_null() { to } else { to.wrapping_add(record.offset as usize) };
                return self.apply_until(1, host).map_err(Stop::Host);
            }
            None => self.enter(Slot { image, position, chain }),
        }
        Ok(())
    }

    /// Empties the queue, unless the host stops that. `fed` says whether every record has entered.
    #[inline(always)]
    pub fn finish<H: Host>(
        &mut self,
        mut fed: Result<bool, Stop<H::Error>>,
        host: &mut H,
    ) -> Result<Progress, Stopped<H::Error>> {
        if !matches!(fed, Err(Stop::Host(_))) {
            fed = self.apply_until(0, host).map_err(Stop::Host).and(fed);
        }
        let applied = self.applied;
        fed.map(|is_done| Progress { applied, is_done }).map_err(|stop| match stop {
            Stop::Log(error) => Stopped { applied, ..error.into() },
            Stop::Host(cause) => Stopped { cause, applied, position: self.slot(applied).position },
        })
    }

    #[inline(always)]
    fn enter(&mut self, slot: Slot) {
        debug_assert!(self.entered - self.applied < SLOTS);
        // SAFETY: the index is within the array.
        unsafe { self.slots.as_mut_ptr().cast::<Slot>().add(self.entered % SLOTS).write(slot) };
        self.entered += 1;
    }

    /// `number` is from `applied` up to `entered`.
    #[inline(always)]
    fn slot(&self, number: usize) -> Slot {
        debug_assert!((self.applied..self.entered).contains(&number));
        // SAFETY: each record that has entered and not left is in its slot.
        unsafe { self.slots.as_ptr().cast::<Slot>().add(number % SLOTS).read() }
    }

    /// The page of the oldest record, if it is an image.
    #[inline(always)]
    fn oldest_page(&self) -> Option<u64> {
        let image = self.slot(self.applied).image;
        // SAFETY: every record has a header, and an image was checked to have a page.
        unsafe { ((*image).header.kind == KIND_PAGE_IMAGE).then(|| (*image).page) }
    }

    /// Applies records until at most `left` are left.
    #[inline(never)]
    fn apply_until<H: Host>(&mut self, left: usize, host: &mut H) -> Result<(), H::Error> {
        while self.entered - self.applied > left {
            let Some(page) = self.oldest_page() else {
                let Slot { image, position, .. } = self.slot(self.applied);
                // SAFETY: the record was checked, and is still there.
                host.undo(&unsafe { Record::at(image.cast(), position) })?;
                self.applied += 1;
                continue;
            };
            let fits = self.copy_images(page, host.lock(page)?);
            host.unlock(page);
            if !fits {
                return Err(BEYOND.at(self.slot(self.applied).position).into());
            }
        }
        Ok(())
    }

    /// Applies the oldest record, which is an image of `page`, and those of that page that follow
    /// it. Returns false at one that reaches beyond `bytes`.
    #[inline(always)]
    fn copy_images(&mut self, page: u64, bytes: &mut [u8]) -> bool {
        loop {
            let image = self.slot(self.applied).image;
            // SAFETY: a checked image is followed by the rest of its size.
            let (offset, payload) = unsafe {
                let header = &(*image).header;
                let length = header.size_bytes as usize - size_of::<Image>();
                (header.offset as usize, slice::from_raw_parts(image.add(1).cast(), length))
            };
            let Some(to) = bytes.get_mut(offset..offset + payload.len()) else { return false };
            to.copy_from_slice(payload);
            self.applied += 1;
            if self.applied == self.entered || self.oldest_page() != Some(page) {
                return true;
            }
        }
    }
}
