//! The short queue between checking a record and applying it.
//!
//! As a record enters, its page starts on its way from memory, and has come by the time that the
//! record leaves. So misses in the log overlap misses in the pages.
//! 1. Records leave in the order that they entered.
//! 2. No page is locked while any other callback runs.

use core::mem::MaybeUninit;
use core::ptr;

use super::host::{Host, Progress, Stopped};
use super::page::BEYOND;
use super::record::{HEADER_BYTES, Image, KIND_PAGE_IMAGE, Record};
use crate::Error;
use crate::prefetch::prefetch;

/// Records have their pages fetched, and are applied, this many at a time.
const STEP: usize = 16;
const SLOTS: usize = 2 * STEP;
/// A record of this size is applied at once, while it is in the cache. Fetching its page first would
/// only read what is about to be overwritten.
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
    located: usize,
    applied: usize,
}

impl<'q> Queue<'q> {
    #[inline(always)]
    pub fn new(slots: &'q mut Slots) -> Self {
        Self { slots, entered: 0, located: 0, applied: 0 }
    }

    /// The chain and position of each record that was not applied, oldest first.
    pub fn left(&self) -> impl DoubleEndedIterator<Item = (usize, u64)> {
        let slots = (self.applied..self.entered).map(|number| self.slot(number));
        slots.map(|slot| (slot.chain, slot.position))
    }

    /// How many records may enter before the next `advance`: at least 1.
    #[inline(always)]
    pub fn room(&self) -> usize {
        STEP - (self.entered - self.located)
    }

    /// # Safety
    /// There is room. The record at `position` has been checked, starts with an `Image` if it is
    /// one, and stays as it is while the queue lives.
    #[inline(always)]
    pub unsafe fn enter(&mut self, image: *const Image, position: u64, chain: usize) {
        debug_assert!(self.room() > 0);
        let slot = Slot { image, position, chain };
        // SAFETY: the index is within the array.
        unsafe { self.slots.as_mut_ptr().cast::<Slot>().add(self.entered % SLOTS).write(slot) };
        self.entered += 1;
    }

    /// Once a whole step has entered, starts fetching its pages, and applies the step before it.
    #[inline(always)]
    pub fn advance<H: Host>(&mut self, host: &mut H) -> Result<(), Stop<H::Error>> {
        if self.room() > 0 {
            return Ok(());
        }
        self.fetch_pages(host);
        self.apply_until(STEP, host).map_err(Stop::Host)
    }

    #[inline(never)]
    fn fetch_pages<H: Host>(&mut self, host: &mut H) {
        let mut last = (0, ptr::null::<u8>());
        for number in self.located.max(self.applied)..self.entered {
            let Some(page) = self.page_of(number) else { continue };
            if last.0 != page || last.1.is_null() {
                last = (page, host.locate(page));
            }
            if !last.1.is_null() {
                // SAFETY: the record was checked, and is still there.
                let header = unsafe { &(*self.slot(number).image).header };
                let to = last.1.wrapping_add(header.offset as usize);
                let end = (header.size_bytes as usize).wrapping_sub(size_of::<Image>() + 1);
                [0, end / 2, end].into_iter().for_each(|at| prefetch(to.wrapping_add(at)));
            }
        }
        self.located = self.entered;
    }

    /// # Safety
    /// There is room, and the record's bytes stay as they are while the queue lives.
    pub unsafe fn push<H: Host>(
        &mut self,
        record: &Record<'_>,
        chain: usize,
        host: &mut H,
    ) -> Result<(), Stop<H::Error>> {
        let (image, position) =
            (record.keys.wrapping_byte_sub(HEADER_BYTES).cast(), record.position);
        if record.page().is_some() && !record.links().is_empty() {
            return Err(Stop::Log(Error::damaged("an image has a store's links", position)));
        }
        // SAFETY: the caller vouches for the room and the bytes.
        unsafe { self.enter(image, position, chain) };
        if record.payload_bytes < LARGE_BYTES {
            return self.advance(host);
        }
        self.located = self.entered;
        self.apply_until(0, host).map_err(Stop::Host)
    }

    /// Empties the queue, unless the host stops that. `fed` says whether every record has entered.
    #[inline(always)]
    pub fn finish<H: Host>(
        &mut self,
        mut fed: Result<bool, Stop<H::Error>>,
        host: &mut H,
    ) -> Result<Progress, Stopped<H::Error>> {
        if !matches!(fed, Err(Stop::Host(_))) {
            self.fetch_pages(host);
            fed = self.apply_until(0, host).map_err(Stop::Host).and(fed);
        }
        let applied = self.applied;
        fed.map(|is_done| Progress { applied, is_done }).map_err(|stop| match stop {
            Stop::Log(error) => Stopped { applied, ..error.into() },
            Stop::Host(cause) => Stopped { cause, applied, position: self.slot(applied).position },
        })
    }

    /// `number` is from `applied` up to `entered`.
    #[inline(always)]
    fn slot(&self, number: usize) -> Slot {
        debug_assert!((self.applied..self.entered).contains(&number));
        // SAFETY: each record that has entered and not left is in its slot.
        unsafe { self.slots.as_ptr().cast::<Slot>().add(number % SLOTS).read() }
    }

    /// The page of a record, if it is an image.
    #[inline(always)]
    fn page_of(&self, number: usize) -> Option<u64> {
        let image = self.slot(number).image;
        // SAFETY: every record has a header, and an image was checked to have a page.
        unsafe { ((*image).header.kind == KIND_PAGE_IMAGE).then(|| (*image).page) }
    }

    /// Applies records until at most `left` are left.
    #[inline(never)]
    fn apply_until<H: Host>(&mut self, left: usize, host: &mut H) -> Result<(), H::Error> {
        while self.entered - self.applied > left {
            let Some(page) = self.page_of(self.applied) else {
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
            // SAFETY: the image was checked, and is still there.
            if !unsafe { Image::restore(self.slot(self.applied).image, bytes) } {
                return false;
            }
            self.applied += 1;
            if self.applied == self.entered || self.page_of(self.applied) != Some(page) {
                return true;
            }
        }
    }
}
