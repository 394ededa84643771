//! The key index, kept in the file `index`: a header, then as many levels as have been needed.
//!
//! It is derived from the log, and believed only as far as it can be checked.
//! 1. No bucket is read or changed until it has passed its checksum and matched its stamp.
//! 2. One that fails makes the whole index *stale*: it answers nothing until it is built again.
//! 3. The file has its header only while the last checkpoint, and the log since, would restore it.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};
use std::{array, slice};

use super::stamps::{self, Entry, Stamps};
use crate::ErrorKind;
use crate::os::disk::Reach;
use crate::os::error::{Doing, Error, Result};
use crate::os::file::{File, Mapping};
use crate::os::home::Home;
use crate::os::shared::{Carver, Part, shareable};
use crate::prefetch::prefetch;
use crate::store::log::{Log, Mode};
use crate::undo::key_index::{Bucket, Chain, Covered, Hit, KeyIndex, Shape};

const FILE: &str = "index";
const HEADER_BYTES: usize = size_of::<Bucket>();
/// Room for some 4,000 million keys, more than the log can hold records.
pub(crate) const MAX_LEVELS: u32 = 12;
/// The levels that each mapping has room for. A new one faults every page in again, so they are few.
const MAPPED_LEVELS: [u32; 3] = [5, 8, MAX_LEVELS];
/// A bucket's stamp never runs this far ahead of the log.
const STAMP_LEAD: u64 = 256;

#[derive(zerocopy::IntoBytes)]
#[repr(C)]
struct State {
    /// The first two are also read without the mutex.
    depth: u32,
    levels: u32,
    buckets: usize,
    has_header: u32,
    padding: u32,
    /// As in [`Covered`].
    started: u64,
    completed: u64,
}

#[repr(C)]
struct Trust {
    /// Odd while the index is stale.
    epoch: AtomicU32,
    doubt: [AtomicU64; 2],
}

shareable!(State);
shareable!(atomic Trust);

/// Kept for as long as the store is open, since threads read it without the mutex.
struct View {
    buckets: Mapping,
    stamps: Mapping,
}

impl View {
    #[inline(always)]
    fn bases(&self) -> (*mut Bucket, *mut Entry) {
        let buckets = self.buckets.base().wrapping_add(HEADER_BYTES).cast();
        (buckets, self.stamps.base().wrapping_add(stamps::HEADER_BYTES).cast())
    }
}

/// What the files of an index say of themselves, when a store is first opened.
pub(crate) struct Survey {
    /// 0 if it has no header.
    pub levels: u32,
    /// The position of the newest checkpoint that was begun, or 0 if the stamps do not say.
    pub checkpoint: u64,
    doubt: [u64; 2],
    levels_in_files: [u32; 2],
}

pub(super) struct Index {
    file: File,
    stamps: Option<File>,
    views: [OnceLock<View>; 3],
    shape: Shape,
    mode: Mode,
    state: Part<State>,
    trust: Part<Trust>,
}

impl Index {
    pub fn open(home: &Home, mode: Mode, carver: &mut Carver) -> Result<Self> {
        let first_buckets = mode.geometry.first_buckets as usize;
        let index = Self {
            file: home.file(FILE, mode.how_to_open())?,
            // Release 0.1 kept none, and an inspection makes none.
            stamps: home.file_if_there(stamps::FILE, mode.how_to_open())?,
            views: Default::default(),
            shape: Shape { first_buckets, growth_log2: 2, neighbours_log2: 2, seed: mode.salt },
            mode,
            state: carver.state(),
            trust: carver.state(),
        };
        index
            .files(0)
            .filter(|_| !mode.is_read_only)
            .for_each(|(file, ..)| _ = file.write_in_place());
        Ok(index)
    }

    /// Each file, with its name and its size at so many levels.
    fn files(&self, levels: u32) -> impl Iterator<Item = (&File, &'static str, u64)> {
        let size = |header_bytes, each| (header_bytes + self.shape.buckets(levels) * each) as u64;
        let stamps_bytes = size(stamps::HEADER_BYTES, size_of::<Entry>());
        let stamps = self.stamps.as_ref().map(|file| (file, stamps::FILE, stamps_bytes));
        stamps.into_iter().chain([(&self.file, FILE, size(HEADER_BYTES, size_of::<Bucket>()))])
    }

    fn header(&self) -> [u8; 16] {
        zerocopy::transmute!([*b"RSCDindx", self.mode.salt.to_le_bytes()])
    }

    pub fn survey(&self) -> Result<Survey> {
        let (mut header, mut levels_in_files) = ([0; 16], [0; 2]);
        self.file.read(0, &mut header).doing("reading", FILE)?;
        for (at, (file, name, _)) in self.files(0).enumerate() {
            let size_bytes = file.size_bytes().doing("reading", name)?;
            let fits =
                |&levels: &u32| self.files(levels).nth(at).is_some_and(|file| file.2 <= size_bytes);
            levels_in_files[at] = (1..=MAX_LEVELS).take_while(fits).count() as u32;
        }
        let read = |file| stamps::Header::read(file, self.mode.salt);
        let stamps = self.stamps.as_ref().map_or(Ok(None), read)?;
        let (checkpoint, doubt) =
            stamps.map_or((0, [0; 2]), |found| (found.checkpoint, found.doubt));
        let levels =
            if header == self.header() { levels_in_files[0].min(levels_in_files[1]) } else { 0 };
        Ok(Survey { levels, checkpoint, doubt, levels_in_files })
    }

    /// Makes all changes so far durable, for a checkpoint at `position` to which the log is durable.
    pub fn save(&self, log: &Log, position: u64, durably: bool) -> Result<()> {
        let doubt = self.trust.doubt.each_ref().map(|bound| bound.load(Relaxed));
        let write = |file| stamps::Header::write(file, self.mode.salt, position, doubt);
        self.stamps.as_ref().map_or(Ok(()), write)?;
        self.files(0).filter(|_| durably).try_for_each(|(file, ..)| log.sync(file.fd, Reach::Data))
    }

    #[inline(always)]
    fn view_for(&self, levels: u32) -> (&OnceLock<View>, u32) {
        let at = usize::from(levels > MAPPED_LEVELS[0]) + usize::from(levels > MAPPED_LEVELS[1]);
        (&self.views[at], MAPPED_LEVELS[at])
    }

    #[cold]
    fn map(&self, levels: u32) -> Result<()> {
        let (view, levels) = self.view_for(levels);
        let map =
            |(file, name, size): (&File, _, _)| file.map(0, size as usize).doing("mapping", name);
        let mut mappings = self.files(levels).map(map);
        if let (Some(stamps), Some(buckets)) = (mappings.next(), mappings.next()) {
            let _ = view.set(View { buckets: buckets?, stamps: stamps? });
        }
        Ok(())
    }

    /// The levels that may hold live entries, and where they lie. It needs no mutex.
    #[inline(always)]
    fn in_use(&self) -> Option<(u32, (*mut Bucket, *mut Entry))> {
        // SAFETY: the state starts with these two, aligned, and they are only read.
        let [depth, levels] = unsafe { &*self.state.first().cast::<[AtomicU32; 2]>() };
        let (depth, levels) = (depth.load(Acquire), levels.load(Acquire));
        Some((depth.min(levels), self.view_for(levels).0.get()?.bases()))
    }

    /// Starts the cache misses of a look-up, so that they overlap. The first level stays cached.
    #[inline(always)]
    pub fn prefetch(&self, key: u64) {
        let Some((depth @ 2.., (buckets, entries))) = self.in_use() else { return };
        for at in self.shape.path(key, depth).skip(1) {
            (0..4).for_each(|line| {
                prefetch(buckets.wrapping_add(at).cast::<u8>().wrapping_add(64 * line))
            });
            prefetch(entries.wrapping_add(at));
        }
    }

    /// Looks a key up without the mutex: a chain that holds it, or `Some(None)` if none does. `None`
    /// if that cannot be told so. `holds` answers likewise for one entry.
    #[inline(always)]
    pub fn glance(&self, key: u64, holds: impl Fn(Hit) -> Option<bool>) -> Option<Option<usize>> {
        let epoch = Some(self.trust.epoch.load(Acquire)).filter(|epoch| epoch % 2 == 0)?;
        let (depth, (buckets, entries)) = self.in_use()?;
        let doubt = self.trust.doubt[0].load(Relaxed)..self.trust.doubt[1].load(Relaxed);
        for at in self.shape.path(key, depth) {
            // SAFETY: the files have this many levels, and the view maps them. Both are only read.
            let (words, entry) = unsafe {
                (
                    &*buckets.add(at).cast::<[AtomicU64; 32]>(),
                    &*entries.add(at).cast::<[AtomicU64; 2]>(),
                )
            };
            let entry = entry.each_ref().map(|word| word.load(Acquire));
            let bucket = Bucket::glance(|word| words[word].load(Relaxed), key)?;
            stamps::matches(at, bucket.seal, entry, &doubt).then_some(())?;
            if bucket.may_have_key
                && let Some(chain) = holder_in(words, key, &holds)?
            {
                return Some(Some(chain));
            }
            if !bucket.was_full {
                break;
            }
        }
        fence(Acquire);
        (self.trust.epoch.load(Relaxed) == epoch).then_some(None)
    }

    /// # Safety
    /// The caller holds the store's mutex for as long as the result lives, and has no other.
    #[inline(always)]
    pub unsafe fn locked(&self) -> Result<Keys<'_>> {
        // SAFETY: see above.
        let state = unsafe { &mut *self.state.first() };
        if state.levels != 0 && self.view_for(state.levels).0.get().is_none() {
            self.map(state.levels)?;
        }
        Ok(Keys { index: self, state })
    }
}

/// [`Index::glance`], in one bucket.
#[inline(never)]
fn holder_in(
    words: &[AtomicU64; 32],
    key: u64,
    holds: impl Fn(Hit) -> Option<bool>,
) -> Option<Option<usize>> {
    let copy: [u64; 32] = array::from_fn(|word| words[word].load(Relaxed));
    let bucket: Bucket = zerocopy::transmute!(copy);
    for (hit, word) in bucket.hits(key)? {
        fence(Acquire);
        let is_held = holds(hit)?;
        // The chain is judged against this position only if the entry has kept it.
        (words[word].load(Acquire) == hit.position).then_some(())?;
        if is_held {
            return Some(Some(hit.chain));
        }
    }
    Some(None)
}

/// The index, under the mutex.
pub(crate) struct Keys<'a> {
    index: &'a Index,
    state: &'a mut State,
}

impl Keys<'_> {
    /// Changes whenever the index becomes stale, or is built again.
    pub fn epoch(&self) -> u32 {
        self.index.trust.epoch.load(Relaxed)
    }

    #[inline(always)]
    pub fn is_stale(&self) -> bool {
        self.epoch() % 2 == 1
    }

    pub fn levels(&self) -> u32 {
        self.state.levels
    }

    pub fn has_header(&self) -> bool {
        self.state.has_header != 0
    }

    /// The buckets as they are. `position` is that of the record that changes them.
    #[inline(always)]
    pub(super) fn open<'k>(
        &'k mut self,
        chains: &'k mut [Chain],
        position: u64,
    ) -> KeyIndex<'k, Stamps<'k>> {
        let covered = Covered { started: self.state.started, completed: self.state.completed };
        let (index, State { depth, levels, buckets, .. }) = (self.index, &mut *self.state);
        let (buckets, entries) = match index.view_for(*levels).0.get().map(View::bases) {
            // SAFETY: the files have this many buckets, which are valid for any bytes, and the mutex
            // makes them ours.
            Some((first, entries)) => unsafe {
                (
                    slice::from_raw_parts_mut(first, *buckets),
                    slice::from_raw_parts_mut(entries, *buckets),
                )
            },
            None => Default::default(),
        };
        let doubt = index.trust.doubt[0].load(Relaxed)..index.trust.doubt[1].load(Relaxed);
        KeyIndex {
            buckets,
            chains,
            shape: index.shape,
            levels: *levels,
            depth,
            // With no power cut to fear, every entry may be replaced.
            covered: if index.mode.is_power { covered } else { Covered::default() },
            witness: Stamps { entries, doubt, checkpoint: covered.started, position },
        }
    }

    /// Rules 2 and 3.
    #[cold]
    pub fn discard(&mut self) -> Result<()> {
        if !self.index.mode.is_read_only {
            self.state.has_header = 0;
            self.index.file.write(0, &[0; 16]).doing("writing", FILE)?;
        }
        self.index.trust.epoch.fetch_or(1, Release);
        fence(Release);
        Ok(())
    }

    /// Empties a stale index. No earlier version of a bucket will match its stamp.
    pub(super) fn clear(&mut self, log: &Log) -> Result<()> {
        if log.mode.is_power {
            log.sync(self.index.file.fd, Reach::Data)?;
        }
        // Part of a further level would show its old entries once it was added again.
        self.set_levels(self.state.levels.max(1)).and_then(|()| self.trim())?;
        let KeyIndex { buckets, witness, .. } = self.open(&mut [], 0);
        let stamp = log.end().max(witness.doubt.end) + STAMP_LEAD;
        witness.entries.fill([stamp; 2]);
        for (at, bucket) in buckets.iter_mut().enumerate() {
            *bucket = Bucket::sealed(stamps::seal(at, stamp));
        }
        Ok(())
    }

    /// Says that it has been built again. The next checkpoint gives it its header.
    pub(super) fn restore(&mut self) {
        self.index.trust.epoch.fetch_add(1, Release);
    }

    pub(super) fn set_depth(&mut self, depth: u32) {
        self.state.depth = depth;
    }

    #[cold]
    pub(super) fn add_level(&mut self) -> Result<()> {
        if self.state.levels == MAX_LEVELS {
            return Err(Error::new(ErrorKind::Full, "the key index is as large as it can be"));
        }
        // Or the next open would find one file longer than the other.
        self.set_levels(self.state.levels + 1).inspect_err(|_| drop(self.trim()))
    }

    fn set_levels(&mut self, levels: u32) -> Result<()> {
        // From the start, since a copy of the store may have holes where its blocks were reserved.
        for (file, name, size_bytes) in self.index.files(levels) {
            file.reserve(0, size_bytes).doing("reserving space", name)?;
        }
        self.adopt_levels(levels)
    }

    pub fn claim(&mut self) -> Result<()> {
        let mut files = self.index.files(self.state.levels).filter(|_| self.state.levels != 0);
        files.try_for_each(|(file, name, size_bytes)| {
            file.claim(0, size_bytes).map(drop).doing("reserving space", name)
        })
    }

    fn adopt_levels(&mut self, levels: u32) -> Result<()> {
        if levels != 0 && self.index.view_for(levels).0.get().is_none() {
            self.index.map(levels)?;
        }
        self.state.buckets = self.index.shape.buckets(levels);
        fence(Release);
        self.state.levels = levels;
        Ok(())
    }

    /// For recovery: takes up the files, as of the checkpoint at `position`. `doubt` is where the
    /// stamps that a power cut may have lost end, if there may have been one.
    pub fn load(&mut self, survey: &Survey, position: u64, doubt: Option<u64>) -> Result<()> {
        let bounds = doubt.map_or(survey.doubt, |end| [position, end]);
        self.index.trust.doubt.iter().zip(bounds).for_each(|(bound, to)| bound.store(to, Relaxed));
        (self.state.started, self.state.completed) = (position, position);
        self.state.has_header = (survey.levels != 0).into();
        let [stamps, index] = survey.levels_in_files;
        match (self.index.mode.is_read_only, stamps == index && doubt.is_none()) {
            (true, _) => self.adopt_levels(survey.levels),
            (_, true) => self.adopt_levels(index).and_then(|()| self.claim()),
            // With no room for the longer file's last level, a rebuild may do without it.
            _ => self.set_levels(stamps.max(index)).or_else(|error| match error.kind() {
                ErrorKind::Io if stamps != index => {
                    self.discard().and(self.adopt_levels(stamps.min(index)))
                }
                _ => Err(error),
            }),
        }
    }

    pub fn begin_checkpoint(&mut self, position: u64) {
        self.state.started = position;
    }

    /// `epoch` is the one in which the checkpoint began.
    pub fn finish_checkpoint(&mut self, position: u64, epoch: u32) -> Result<()> {
        self.state.completed = position;
        if !self.has_header() && !self.is_stale() && epoch == self.epoch() {
            self.index.file.write(0, &self.index.header()).doing("writing", FILE)?;
            self.state.has_header = 1;
        }
        Ok(())
    }

    /// Whether a finished checkpoint shows everything up to `position`.
    pub fn is_saved_to(&self, position: u64) -> bool {
        self.state.completed == position && self.has_header()
    }

    /// Marks as unwritten everything that a failed sync may have lost.
    pub fn rewrite(&mut self) -> Result<()> {
        let mut files = self.index.files(self.state.levels);
        files.try_for_each(|(file, name, size_bytes)| {
            file.rewrite(0, size_bytes).doing("writing", name)
        })
    }

    /// For the last close, with no chain left: keeps only so many levels. With none, the next open
    /// makes the files afresh.
    pub fn shrink_to(&mut self, levels: u32) -> Result<()> {
        self.adopt_levels(levels.min(self.state.levels))
    }

    /// Gives back whatever lies beyond the levels in use.
    pub fn trim(&mut self) -> Result<()> {
        let mut files = self.index.files(self.state.levels);
        files.try_for_each(|(file, name, size_bytes)| {
            let size_bytes = if self.state.levels == 0 { 0 } else { size_bytes };
            file.shorten(size_bytes).doing("shrinking", name)
        })
    }

    /// Checks some buckets, and says whether there are more.
    pub fn verify(&mut self, buckets: std::ops::Range<usize>) -> Result<bool> {
        let (is_stale, index) = (self.is_stale(), self.open(&mut [], 0));
        let mut within = buckets.start..buckets.end.min(index.buckets.len());
        let offset = match within.find(|&at| index.checked(at).is_err()) {
            _ if is_stale => 0,
            Some(at) => HEADER_BYTES + at * size_of::<Bucket>(),
            None => return Ok(buckets.end < index.buckets.len()),
        };
        Err(damage(offset))
    }
}

pub(super) fn damage(offset: usize) -> Error {
    let cause =
        "the key index is damaged or out of date; `rescind recover` builds it again from the log";
    Error::damaged(cause, FILE).at(offset as u64)
}
