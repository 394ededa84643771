//! The AVX2 kernel: one gather reads a field of eight descriptors.

use core::arch::asm;
use core::arch::x86_64::*;

use super::{Bitmap, STREAMS, Sieve, Window};
use crate::pool::query::{Filter, Query};

const MEMBERS: u32 = (1 << STREAMS) - 1;

cpufeatures::new!(cpu, "avx2");

#[inline]
pub(super) fn is_available() -> bool {
    cpu::get()
}

#[target_feature(enable = "avx2")]
pub(super) fn mark(window: Window<'_>, query: &Query<'_>, bitmap: &mut Bitmap) -> bool {
    // Lanes beyond the last stream repeat it, and are left out of the result.
    let lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
    let members = _mm256_min_epi32(lanes, _mm256_set1_epi32(STREAMS as i32 - 1));
    let offsets = _mm256_mullo_epi32(members, _mm256_set1_epi32(window.spacing() as i32));
    window.mark(Avx2 { offsets }, query, bitmap)
}

/// Exists only where AVX2 does.
#[derive(Clone, Copy)]
struct Avx2 {
    /// Of each member from the first, in bytes.
    offsets: __m256i,
}

impl Avx2 {
    /// # Safety
    /// As for [`Sieve`].
    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn gather(self, field: *const u8) -> __m256i {
        let mut fields = _mm256_setzero_si256();
        // SAFETY: this is eight aligned 32-bit loads, each of them a relaxed atomic load of a
        // field. The intrinsic would count as a plain read, which may not race.
        unsafe {
            asm!(
                "vpgatherdd {fields}, [{field} + {offsets}], {lanes}",
                fields = inout(ymm_reg) fields,
                field = in(reg) field,
                offsets = in(ymm_reg) self.offsets,
                lanes = inout(ymm_reg) _mm256_set1_epi32(-1) => _,
                options(readonly, nostack, preserves_flags),
            );
        }
        fields
    }
}

impl Sieve for Avx2 {
    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn equal(self, field: *const u8, value: u32) -> u32 {
        // SAFETY: passed on to the caller.
        let fields = unsafe { self.gather(field) };
        let equal = _mm256_cmpeq_epi32(fields, _mm256_set1_epi32(value as i32));
        _mm256_movemask_ps(_mm256_castsi256_ps(equal)) as u32 & MEMBERS
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn in_filter(self, field: *const u8, filter: Filter<'_>) -> u32 {
        // SAFETY: passed on to the caller.
        let fields = unsafe { self.gather(field) };
        let products = _mm256_mullo_epi32(fields, _mm256_set1_epi32(Filter::MULTIPLIER as i32));
        let bits = _mm256_srlv_epi32(products, _mm256_set1_epi32(filter.shift() as i32));
        // SAFETY: the shift keeps each bit number within the filter, which nothing writes.
        let words = unsafe {
            _mm256_i32gather_epi32::<4>(
                filter.words().as_ptr().cast(),
                _mm256_srli_epi32::<5>(bits),
            )
        };
        let to_sign = _mm256_andnot_si256(bits, _mm256_set1_epi32(31));
        _mm256_movemask_ps(_mm256_castsi256_ps(_mm256_sllv_epi32(words, to_sign))) as u32 & MEMBERS
    }
}
