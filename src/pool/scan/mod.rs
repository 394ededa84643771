//! The pass over the descriptors.
//!
//! Memory bounds a pass, and one sequential reader leaves it idle at every page boundary. So the
//! pool is taken a window at a time, and each window is read as several interleaved streams.
//! Matches go to a bitmap in the cursor, which gives them back in ascending order.
//!
//! A group is one descriptor from each stream. A sieve reads one field of a group and rules most
//! of it out. Only those that pass have their whole tag read and matched.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod portable;

use static_assertions::const_assert;

use super::cursor::{Cursor, HELD_WORDS, stage};
use super::descriptors::Pool;
use super::query::{Filter, Query};
use super::target::Tag;
use crate::{Error, ErrorKind};

const STREAMS: u32 = 8;
/// Not a round number, so that the streams fall in different cache sets.
const STREAM_BUFFERS: u32 = 2039;
const WINDOW: u32 = STREAMS * STREAM_BUFFERS;
/// How many descriptors ahead each stream prefetches; 0 leaves it to the hardware.
const PREFETCH_AHEAD: u32 = 0;

/// The kernels for a query that looks for one value, and for one that needs the filter, where the
/// processor has them.
const KERNEL_FOR_ONE: Kernel = Kernel::Portable;
const KERNEL_FOR_MANY: Kernel = Kernel::Avx2;

const_assert!(WINDOW as usize <= HELD_WORDS * 32);
// A gather has eight lanes.
const_assert!(STREAMS <= 8);

/// A way to run the pass. Only tests choose one; not covered by any stability promise.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kernel {
    /// Relaxed atomic loads: the model for the others.
    Portable,
    /// Gathers eight fields at once.
    Avx2,
}

impl Kernel {
    /// The kernels that this processor runs.
    pub fn available() -> impl Iterator<Item = Self> {
        [Self::Portable, Self::Avx2].into_iter().filter(|kernel| kernel.is_available())
    }

    #[inline]
    fn is_available(self) -> bool {
        match self {
            Self::Portable => true,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => avx2::is_available(),
            #[cfg(not(target_arch = "x86_64"))]
            Self::Avx2 => false,
        }
    }
}

/// The two tests that a kernel makes on one field of a group. Bit `i` of a result is set if
/// the descriptor of stream `i` passes.
///
/// # Safety
/// For both, `field` is a field of a descriptor in the first stream of the sieve's window.
trait Sieve: Copy {
    unsafe fn equal(self, field: *const u8, value: u32) -> u32;
    unsafe fn in_filter(self, field: *const u8, filter: Filter<'_>) -> u32;
}

impl Pool<'_> {
    /// Writes the next matching buffers to `out`, in ascending order, and returns how many. Fewer
    /// than `out.len()` means that the scan has ended.
    ///
    /// Every buffer that keeps a matching tag throughout is reported, once. One that is retagged
    /// meanwhile may be reported too, so recheck each under its lock.
    ///
    /// # Errors
    /// `out` is empty, the query was built for other fields, or an index has used the cursor.
    pub fn scan(
        &self,
        query: &Query<'_>,
        cursor: &mut Cursor,
        out: &mut [u32],
    ) -> Result<usize, Error> {
        let one = query.one_relation().is_some() || query.one_database().is_some();
        let wanted = if one { KERNEL_FOR_ONE } else { KERNEL_FOR_MANY };
        let kernel = if wanted.is_available() { wanted } else { Kernel::Portable };
        self.scan_with(kernel, query, cursor, out)
    }

    /// As [`Pool::scan`], with a chosen kernel.
    #[doc(hidden)]
    pub fn scan_with(
        &self,
        kernel: Kernel,
        query: &Query<'_>,
        cursor: &mut Cursor,
        out: &mut [u32],
    ) -> Result<usize, Error> {
        query.check(self, out)?;
        if !kernel.is_available() {
            return Err(Error::new(ErrorKind::Unsupported, "the processor lacks this kernel"));
        }
        cursor.enter(stage::PASS)?;
        let nothing_wanted = query.relation_count() == 0 && !query.drops_databases();
        let end = if nothing_wanted { 0 } else { cursor.end.min(self.buffer_count()) };
        // A gather's offsets are signed 32-bit numbers.
        let longest = WINDOW.min(i32::MAX as u32 / self.stride);
        let mut count = 0;
        loop {
            count += take_matches(cursor, &mut out[count..]);
            if count == out.len() || cursor.next >= end {
                return Ok(count);
            }
            let window =
                Window { pool: *self, first: cursor.next, len: longest.min(end - cursor.next) };
            (cursor.window, cursor.next) = (window.first, window.first + window.len);
            cursor.count_lines(self.lines_in(window.len));
            let bitmap = &mut cursor.held;
            let found_any = match kernel {
                #[cfg(target_arch = "x86_64")]
                // SAFETY: the kernel was just found available.
                Kernel::Avx2 => unsafe { avx2::mark(window, query, bitmap) },
                _ => portable::mark(window, query, bitmap),
            };
            cursor.taken = 0;
            cursor.filled = if found_any { window.len.div_ceil(32) } else { 0 };
        }
    }
}

/// Moves matches from the cursor's bitmap to `out`. A bitmap that has been emptied is all zeros,
/// ready for the next window.
fn take_matches(cursor: &mut Cursor, out: &mut [u32]) -> usize {
    let mut count = 0;
    let words = cursor.held.iter_mut().enumerate().take(cursor.filled as usize);
    for (number, word) in words.skip(cursor.taken as usize).filter(|(_, word)| **word != 0) {
        let first = cursor.window.wrapping_add(number as u32 * 32);
        while *word != 0 {
            let Some(next) = out.get_mut(count) else {
                cursor.taken = number as u32;
                return count;
            };
            *next = first.wrapping_add(word.trailing_zeros());
            *word &= *word - 1;
            count += 1;
        }
    }
    cursor.filled = 0;
    count
}

type Bitmap = [u32; HELD_WORDS];

/// At most `WINDOW` buffers, all in the pool.
#[derive(Clone, Copy)]
struct Window<'a> {
    pool: Pool<'a>,
    first: u32,
    len: u32,
}

impl Window<'_> {
    #[inline(always)]
    fn stream_len(self) -> u32 {
        self.len / STREAMS
    }

    /// The bytes from one member of a group to the next.
    #[inline(always)]
    fn spacing(self) -> usize {
        self.stream_len() as usize * self.pool.stride as usize
    }

    /// Sets the bit of each matching buffer, and returns whether there was one.
    #[inline(always)]
    fn mark(self, sieve: impl Sieve, query: &Query<'_>, bitmap: &mut Bitmap) -> bool {
        let (pool, filter) = (self.pool, query.filter);
        // SAFETY: `sift` passes a buffer of the first stream, and the offsets are fields.
        let equal =
            |group, offset, value| unsafe { sieve.equal(pool.address(group, offset), value) };
        // SAFETY: as above.
        let filtered =
            |group, offset| unsafe { sieve.in_filter(pool.address(group, offset), filter) };
        let matches = |tag| query.matches(tag);

        if let Some(&one) = query.one_relation() {
            let passing = |group| equal(group, pool.relation, one.id.relation);
            self.sift(passing, |tag| one.matches(tag), bitmap)
        } else if !query.drops_databases() {
            self.sift(|group| filtered(group, pool.relation), matches, bitmap)
        } else if pool.presence.database == 0 {
            self.sift(|_| (1 << STREAMS) - 1, |_| true, bitmap)
        } else if let Some(database) = query.one_database() {
            let passing = |group| equal(group, pool.database, database);
            self.sift(passing, |tag| tag.id.database == database, bitmap)
        } else {
            let passing = |group| filtered(group, pool.relation) | filtered(group, pool.database);
            self.sift(passing, matches, bitmap)
        }
    }

    #[inline(always)]
    fn sift(
        self,
        passing: impl Fn(u32) -> u32,
        matches: impl Fn(Tag) -> bool,
        bitmap: &mut Bitmap,
    ) -> bool {
        let (Self { pool, first, len }, stream_len) = (self, self.stream_len());
        let mut found = 0;
        let mut confirm = |at: u32| {
            let confirmed = u32::from(pool.tag(first + at).is_some_and(&matches));
            bitmap[at as usize / 32 % HELD_WORDS] |= confirmed << (at % 32);
            found |= confirmed;
        };
        for step in 0..stream_len {
            if PREFETCH_AHEAD != 0 {
                self.prefetch_group(step);
            }
            let mut candidates = passing(first + step);
            while candidates != 0 {
                confirm(candidates.trailing_zeros() * stream_len + step);
                candidates &= candidates - 1;
            }
        }
        (STREAMS * stream_len..len).for_each(confirm);
        found != 0
    }

    /// A stream near its end prefetches the start of its successor in the next window.
    #[inline(always)]
    fn prefetch_group(self, step: u32) {
        let stream_len = self.stream_len();
        let leap = if step + PREFETCH_AHEAD < stream_len { 0 } else { self.len - stream_len };
        let ahead = self.first.wrapping_add(step + PREFETCH_AHEAD + leap);
        (0..STREAMS).for_each(|stream| self.pool.prefetch(ahead.wrapping_add(stream * stream_len)));
    }
}
