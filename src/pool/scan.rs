//! The pass over the descriptors.
//!
//! Memory bounds a pass, and one sequential reader leaves it idle at every page boundary. So the
//! pool is taken a window at a time, and each window is read as several interleaved streams.
//! Matches go to a bitmap in the cursor, which gives them back in ascending order.
//!
//! A group is one descriptor from each stream. A sieve reads one field of a group and rules most
//! of it out. Only those that pass have their whole tag read and matched.
//!
//! A pool that fits in the cache has no latency to hide, so one relation is sought there in order.

use static_assertions::const_assert;

use super::cursor::{Cursor, HELD_WORDS, stage};
use super::descriptors::{Pool, load};
use super::query::{OneRelation, Query};
use super::target::Tag;
use crate::Error;

const STREAMS: u32 = 8;
/// Not a round number, so that the streams fall in different cache sets.
const STREAM_BUFFERS: u32 = 2039;
const WINDOW: u32 = STREAMS * STREAM_BUFFERS;
/// How many descriptors ahead each stream prefetches.
const PREFETCH_AHEAD: u32 = 8;
/// A pool of fewer lines is likely to be in the caches, where prefetching only costs.
const PREFETCH_FROM_LINES: u64 = 1 << 18;
/// A pool of at most this many lines is read in order.
const IN_ORDER_LINES: u64 = 1 << 15;

const_assert!(WINDOW as usize <= HELD_WORDS * 32);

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
        query.check(self, out)?;
        if cursor.stage == stage::NEW {
            (cursor.next, cursor.taken, cursor.filled) = (cursor.first, 0, 0);
            cursor.held.fill(0);
        }
        cursor.enter(stage::PASS)?;
        let nothing_wanted = query.relation_count() == 0 && !query.drops_databases();
        let end = if nothing_wanted { 0 } else { cursor.end.min(self.buffer_count()) };
        if let Some(one) = query.one_relation()
            && self.lines_in(self.buffer_count()) <= IN_ORDER_LINES
        {
            let (first, next) = (cursor.next, &mut cursor.next);
            let count = self.scan_in_order(one, next, end, out);
            cursor.count_lines(self.lines_in(cursor.next - first));
            return Ok(count);
        }
        let mut count = 0;
        loop {
            count += take_matches(cursor, &mut out[count..]);
            if count == out.len() || cursor.next >= end {
                return Ok(count);
            }
            let window =
                Window { pool: *self, first: cursor.next, len: WINDOW.min(end - cursor.next) };
            (cursor.window, cursor.next) = (window.first, window.first + window.len);
            cursor.count_lines(self.lines_in(window.len));
            let found_any = window.mark(query, &mut cursor.held);
            cursor.taken = 0;
            cursor.filled = if found_any { window.len.div_ceil(32) } else { 0 };
        }
    }

    /// Moves `next` towards `end` until `out` is full.
    #[inline(never)]
    fn scan_in_order(self, one: &OneRelation, next: &mut u32, end: u32, out: &mut [u32]) -> usize {
        let (mut at, end, mut count) = (*next, end.min(self.buffer_count()), 0);
        while at < end && count < out.len() {
            // SAFETY: `at < end`, and `end` is within the pool.
            at = unsafe { self.seek(one.id.relation, at, end) };
            // Written before it is known to match, which spares an unpredictable branch.
            out[count] = at;
            count += usize::from(self.tag(at).is_some_and(|tag| one.matches(tag)));
            at += 1;
        }
        *next = at;
        count
    }

    /// The first buffer of `at..end` that may have this relation number.
    ///
    /// # Safety
    /// The range is in the pool, and not empty.
    #[inline(always)]
    unsafe fn seek(self, relation: u32, mut at: u32, end: u32) -> u32 {
        const UNROLLED: u32 = 8;
        let mut field = self.address(at, self.relation);
        while end - at > UNROLLED {
            for member in 0..UNROLLED {
                // SAFETY: it is a field of a buffer before `end`.
                if unsafe { load(field) } == relation {
                    return at + member;
                }
                field = field.wrapping_add(self.stride as usize);
            }
            at += UNROLLED;
        }
        at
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

    /// Sets bit `i` if the field at `offset` passes in stream `i` of the group that starts at `first`.
    /// With no branch for each member, a large relation's frequent matches cost no mispredictions.
    #[inline(always)]
    fn sieve(self, first: u32, offset: u32, passes: impl Fn(u32) -> bool) -> u32 {
        let field = self.pool.address(first, offset);
        let spacing = self.stream_len() as usize * self.pool.stride as usize;
        (0..STREAMS).fold(0, |mask, member| {
            // SAFETY: `sift` passes a buffer of the first stream, so each member is in the window,
            // and `mark` passes the offset of a field.
            mask | u32::from(passes(unsafe { load(field.add(member as usize * spacing)) }))
                << member
        })
    }

    /// Sets the bit of each matching buffer, and returns whether there was one.
    #[inline(never)]
    fn mark(self, query: &Query<'_>, bitmap: &mut Bitmap) -> bool {
        let (pool, filter) = (self.pool, query.filter);
        let equal = |group, offset, value| self.sieve(group, offset, |found| found == value);
        let filtered = |group, offset| self.sieve(group, offset, |found| filter.may_hold(found));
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
        let (mut found, prefetches) =
            (0, pool.lines_in(pool.buffer_count()) >= PREFETCH_FROM_LINES);
        let mut confirm = |at: u32| {
            let confirmed = u32::from(pool.tag(first + at).is_some_and(&matches));
            bitmap[at as usize / 32 % HELD_WORDS] |= confirmed << (at % 32);
            found |= confirmed;
        };
        for step in 0..stream_len {
            if prefetches {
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
