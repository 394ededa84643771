//! Comparing all the words of a bucket, or all the notes of a run, at once. Each word is read
//! atomically, but not all at one moment. SSE2 is part of x86-64, so nothing is chosen at run time.

#[cfg(not(all(target_arch = "x86_64", not(loom))))]
pub(super) use portable::{matching, with_note};
#[cfg(all(target_arch = "x86_64", not(loom)))]
pub(super) use sse2::{matching, with_note};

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

    use crate::pool::index::table::{Bucket, Run};

    /// A bit for each word whose `mask` bits are `value`.
    pub fn matching(bucket: &Bucket, mask: u32, value: u32) -> u32 {
        let words = bucket.0.iter().map(|word| word.load(Relaxed));
        words.rfold(0, |bits, word| bits << 1 | u32::from(word & mask == value))
    }

    /// A bit for each buffer of the run that has this note.
    pub fn with_note(run: &Run, wanted: u16) -> u32 {
        run.0.iter().rfold(0, |bits, found| bits << 1 | u32::from(found.load(Relaxed) == wanted))
    }
}

#[cfg(all(target_arch = "x86_64", not(loom)))]
mod sse2 {
    use core::arch::asm;
    use core::arch::x86_64::*;

    use crate::pool::index::table::{Bucket, Run};

    /// The two halves of 32 bytes of atomics.
    #[inline(always)]
    fn load<T, const N: usize>(atomics: &[T; N]) -> [__m128i; 2] {
        const { assert!(size_of::<[T; N]>() == 32) };
        let (low, high);
        // SAFETY: this stands for a relaxed load of each of the aligned lanes, none of which it can
        // tear. The intrinsic would count as a plain read, which may not race.
        unsafe {
            asm!(
                "movdqu {low}, [{atomics}]",
                "movdqu {high}, [{atomics} + 16]",
                low = out(xmm_reg) low,
                high = out(xmm_reg) high,
                atomics = in(reg) atomics,
                options(readonly, nostack, preserves_flags),
            );
        }
        [low, high]
    }

    #[inline(always)]
    pub fn matching(bucket: &Bucket, mask: u32, value: u32) -> u32 {
        let (eights, _) = bucket.0.as_chunks::<8>();
        // SAFETY: every x86-64 processor has SSE2.
        unsafe {
            let (mask, value) = (_mm_set1_epi32(mask as i32), _mm_set1_epi32(value as i32));
            let equal = |lanes| _mm_cmpeq_epi32(_mm_and_si128(lanes, mask), value);
            let eight = |at: usize| {
                let [low, high] = load(&eights[at]);
                _mm_packs_epi32(equal(low), equal(high))
            };
            let sixteen = |at| _mm_movemask_epi8(_mm_packs_epi16(eight(at), eight(at + 1))) as u32;
            sixteen(0) | sixteen(2) << 16
        }
    }

    #[inline(always)]
    pub fn with_note(run: &Run, wanted: u16) -> u32 {
        let (halves, _) = run.0.as_chunks::<16>();
        // SAFETY: every x86-64 processor has SSE2.
        let half = |at: usize| unsafe {
            let equal = |lanes| _mm_cmpeq_epi16(lanes, _mm_set1_epi16(wanted as i16));
            let [low, high] = load(&halves[at]);
            _mm_movemask_epi8(_mm_packs_epi16(equal(low), equal(high))) as u32
        };
        half(0) | half(1) << 16
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use core::array::from_fn;

    use super::super::table::{Bucket, Run};
    use super::*;

    #[test]
    fn the_chosen_comparisons_agree_with_the_portable_ones() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut word = move || random.u32(..) & 0x8001_8001;
        for _ in 0..1000 {
            let (bucket, mask, value) = (Bucket(from_fn(|_| word().into())), word(), word());
            assert_eq!(matching(&bucket, mask, value), portable::matching(&bucket, mask, value));

            let (run, wanted) = (Run(from_fn(|_| (word() as u16).into())), word() as u16);
            assert_eq!(with_note(&run, wanted), portable::with_note(&run, wanted));
        }
    }
}
