//! Comparing all the words of a bucket, or all the fingerprints of a run, at once. SSE2 is part of
//! x86-64, so nothing is chosen at run time.

use super::table::{Bucket, Run, WORDS};

#[cfg(not(all(target_arch = "x86_64", not(loom))))]
use portable as chosen;
#[cfg(all(target_arch = "x86_64", not(loom)))]
use sse2 as chosen;

/// A copy of a bucket. Each word was read atomically, but not all at one moment.
#[repr(C, align(16))]
pub(super) struct Snapshot(pub [u32; WORDS]);

impl Snapshot {
    #[inline(always)]
    pub fn of(bucket: &Bucket) -> Self {
        chosen::snapshot(bucket)
    }

    /// A bit for each word whose `mask` bits are `value`.
    #[inline(always)]
    pub fn matching(&self, mask: u32, value: u32) -> u32 {
        chosen::matching(self, mask, value)
    }
}

/// A bit for each buffer of the run that has this fingerprint.
#[inline(always)]
pub(super) fn with_fingerprint(run: &Run, fingerprint: u16) -> u32 {
    chosen::with_fingerprint(run, fingerprint)
}

#[inline(always)]
pub(super) fn set_bits(mut bits: u32) -> impl Iterator<Item = usize> {
    core::iter::from_fn(move || {
        let lowest = (bits != 0).then(|| bits.trailing_zeros() as usize)?;
        bits &= bits - 1;
        Some(lowest)
    })
}

#[cfg(any(test, loom, not(target_arch = "x86_64")))]
mod portable {
    use core::sync::atomic::Ordering::Relaxed;

    use super::{Bucket, Run, Snapshot};

    pub fn snapshot(bucket: &Bucket) -> Snapshot {
        Snapshot(bucket.0.each_ref().map(|word| word.load(Relaxed)))
    }

    pub fn matching(words: &Snapshot, mask: u32, value: u32) -> u32 {
        words.0.iter().rfold(0, |bits, word| bits << 1 | u32::from(word & mask == value))
    }

    pub fn with_fingerprint(run: &Run, wanted: u16) -> u32 {
        run.0.iter().rfold(0, |bits, found| bits << 1 | u32::from(found.load(Relaxed) == wanted))
    }
}

#[cfg(all(target_arch = "x86_64", not(loom)))]
mod sse2 {
    use core::arch::asm;
    use core::arch::x86_64::*;

    use zerocopy::transmute;

    use super::{Bucket, Run, Snapshot};

    /// # Safety
    /// `atomics` is aligned to 16 bytes, and has 16 bytes of atomics at `OFFSET`.
    #[inline(always)]
    unsafe fn load<const OFFSET: usize, T>(atomics: &T) -> __m128i {
        let lanes;
        // SAFETY: this stands for a relaxed load of each lane, none of which it can tear. The
        // intrinsic would count as a plain read, which may not race.
        unsafe {
            asm!(
                "movdqa {lanes}, [{atomics} + {OFFSET}]",
                lanes = out(xmm_reg) lanes,
                atomics = in(reg) atomics,
                OFFSET = const OFFSET,
                options(readonly, nostack, preserves_flags),
            );
        }
        lanes
    }

    #[inline(always)]
    fn load_line<T, const N: usize>(line: &[T; N]) -> [__m128i; 4] {
        assert!(size_of_val(line) == 64 && line.as_ptr().addr().is_multiple_of(16));
        // SAFETY: just checked.
        unsafe {
            [load::<0, _>(line), load::<16, _>(line), load::<32, _>(line), load::<48, _>(line)]
        }
    }

    #[inline(always)]
    pub fn snapshot(bucket: &Bucket) -> Snapshot {
        let (lines, _) = bucket.0.as_chunks::<16>();
        Snapshot(transmute!([load_line(&lines[0]), load_line(&lines[1])]))
    }

    /// One bit for each 16-bit lane, which is all ones or all zeros.
    #[inline(always)]
    fn bits(lanes: [__m128i; 4]) -> u32 {
        // SAFETY: every x86-64 processor has SSE2.
        let half = |a, b| unsafe { _mm_movemask_epi8(_mm_packs_epi16(a, b)) as u32 };
        half(lanes[0], lanes[1]) | half(lanes[2], lanes[3]) << 16
    }

    #[inline(always)]
    pub fn matching(words: &Snapshot, mask: u32, value: u32) -> u32 {
        let words: [__m128i; 8] = transmute!(words.0);
        // SAFETY: every x86-64 processor has SSE2.
        unsafe {
            let (mask, value) = (_mm_set1_epi32(mask as i32), _mm_set1_epi32(value as i32));
            let equal = |at: usize| _mm_cmpeq_epi32(_mm_and_si128(words[at], mask), value);
            let pair = |at: usize| _mm_packs_epi32(equal(at), equal(at + 1));
            bits([pair(0), pair(2), pair(4), pair(6)])
        }
    }

    #[inline(always)]
    pub fn with_fingerprint(run: &Run, wanted: u16) -> u32 {
        let lanes = load_line(&run.0);
        // SAFETY: every x86-64 processor has SSE2.
        let equal =
            |at: usize| unsafe { _mm_cmpeq_epi16(lanes[at], _mm_set1_epi16(wanted as i16)) };
        bits([equal(0), equal(1), equal(2), equal(3)])
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use core::array::from_fn;

    use super::*;

    #[test]
    fn the_chosen_comparisons_agree_with_the_portable_ones() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut word = move || random.u32(..) & 0x8001_8001;
        for _ in 0..1000 {
            let bucket = Bucket(from_fn(|_| word().into()));
            let (mask, value) = (word(), word());
            let expected = portable::matching(&portable::snapshot(&bucket), mask, value);
            assert_eq!(Snapshot::of(&bucket).matching(mask, value), expected);

            let (run, wanted) = (Run(from_fn(|_| (word() as u16).into())), word() as u16);
            assert_eq!(with_fingerprint(&run, wanted), portable::with_fingerprint(&run, wanted));
        }
    }
}
