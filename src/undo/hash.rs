//! XXH3-64, with the widest vectors that this processor and system allow.
//!
//! `xxhash-rust` settles on its vectors when it is compiled: SSE2 or NEON in a portable build. So
//! the loop over a long input is here too, for AVX2 and AVX-512. So is the formula for 129 to 240
//! bytes, where a row's image lies and the library takes twice the instructions. The values are
//! the same.

use xxhash_rust::xxh3::xxh3_64;
use zerocopy::FromBytes;

use crate::prefetch::prefetch;

/// Up to this length XXH3 uses no vectors.
const MOST_SHORT_BYTES: usize = 240;
const SECRET: &[u8; 192] = &xxhash_rust::const_xxh3::const_custom_default_secret(0);
const LENGTH_FACTOR: u64 = 0x9E37_79B1_85EB_CA87;

/// What to fetch, for the length of a long input, while it is hashed. The processor's
/// own prefetch stops at each memory page, and knows nothing of what comes after the hash.
#[derive(Clone, Copy)]
pub(crate) struct Ahead(pub *const u8);

impl Ahead {
    pub const NOTHING: Self = Self(core::ptr::null());

    /// Starts the processor's own prefetch in each memory page.
    fn start(self, length: usize) {
        let length = if self.0.is_null() { 0 } else { length };
        for page in (self.0.align_offset(4096)..length).step_by(4096) {
            (0..4).for_each(|line| prefetch(self.0.wrapping_add(page + 64 * line)));
        }
    }
}

#[inline(always)]
pub(crate) fn hash(bytes: &[u8], ahead: Ahead) -> u64 {
    match bytes.len() {
        129..=MOST_SHORT_BYTES => hash_middling(bytes),
        ..129 => xxh3_64(bytes),
        _ => hash_long(bytes, ahead),
    }
}

#[inline(always)]
fn hash_middling(bytes: &[u8]) -> u64 {
    // From memory, the keys take less code than as constants.
    let secret = core::hint::black_box(SECRET);
    let mut hash = (bytes.len() as u64).wrapping_mul(LENGTH_FACTOR);
    for pair in 0..8 {
        hash = hash.wrapping_add(fold(read(bytes, 16 * pair), read(secret, 16 * pair)));
    }
    hash = avalanche(hash);
    for pair in 8..15 {
        if 16 * (pair + 1) > bytes.len() {
            break;
        }
        hash = hash.wrapping_add(fold(read(bytes, 16 * pair), read(secret, 16 * pair - 125)));
    }
    avalanche(hash.wrapping_add(fold(read(bytes, bytes.len() - 16), read(secret, 119))))
}

#[inline(always)]
fn read<T: FromBytes>(bytes: &[u8], at: usize) -> T {
    T::read_from_bytes(&bytes[at..at + size_of::<T>()]).expect("the sizes are equal")
}

#[inline(always)]
fn fold(words: [u64; 2], key: [u64; 2]) -> u64 {
    let product = u128::from(words[0] ^ key[0]) * u128::from(words[1] ^ key[1]);
    product as u64 ^ (product >> 64) as u64
}

#[inline(always)]
fn avalanche(hash: u64) -> u64 {
    let hash = (hash ^ hash >> 37).wrapping_mul(0x1656_6791_9E37_79F9);
    hash ^ hash >> 32
}

#[inline(never)]
fn hash_long(bytes: &[u8], ahead: Ahead) -> u64 {
    #[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
    if let Some(kernel) = x86::kernels().next() {
        // SAFETY: `kernels` offers only what the processor and the system support.
        return unsafe { kernel(bytes, ahead) };
    }
    ahead.start(bytes.len());
    xxh3_64(bytes)
}

#[cfg(any(test, all(target_arch = "x86_64", target_feature = "sse2")))]
mod stripes {
    use zerocopy::{FromBytes, Immutable, IntoBytes};

    use super::{Ahead, LENGTH_FACTOR, SECRET, avalanche, fold, prefetch, read};

    const STRIPE_BYTES: usize = 64;
    const BLOCK_BYTES: usize = 16 * STRIPE_BYTES;
    pub const SCRAMBLER: u64 = 0x9E37_79B1;
    const FIRST_SUMS: [u64; 8] = [
        0xC2B2_AE3D,
        LENGTH_FACTOR,
        0xC2B2_AE3D_27D4_EB4F,
        0x1656_67B1_9E37_79F9,
        0x85EB_CA77_C2B2_AE63,
        0x85EB_CA77,
        0x27D4_EB2F_1656_67C5,
        SCRAMBLER,
    ];

    /// Hashes more than 240 bytes. `N` vectors `V` make a stripe. `absorb` takes sums, data and a
    /// key, and `scramble` takes sums and a key.
    #[inline(always)]
    pub fn hash<V: Copy + FromBytes + IntoBytes + Immutable, const N: usize>(
        bytes: &[u8],
        ahead: Ahead,
        absorb: impl Fn(V, V, V) -> V,
        scramble: impl Fn(V, V) -> V,
    ) -> u64 {
        let mut ahead = if ahead.0.is_null() { bytes.as_ptr() } else { ahead.0 };
        let mut add = |sums: &mut [V; N], data: &[u8], key_at: usize| {
            prefetch(ahead);
            ahead = ahead.wrapping_add(STRIPE_BYTES);
            let (data, key): ([V; N], [V; N]) = (read(data, 0), read(SECRET, key_at));
            for at in 0..N {
                sums[at] = absorb(sums[at], data[at], key[at]);
            }
        };
        let mut sums: [V; N] = read(FIRST_SUMS.as_bytes(), 0);
        let (blocks, rest) = bytes[..bytes.len() - 1].as_chunks::<BLOCK_BYTES>();
        for block in blocks {
            for (number, data) in block.as_chunks::<STRIPE_BYTES>().0.iter().enumerate() {
                add(&mut sums, data, 8 * number);
            }
            let key: [V; N] = read(SECRET, 128);
            for at in 0..N {
                sums[at] = scramble(sums[at], key[at]);
            }
        }
        for (number, data) in rest.as_chunks::<STRIPE_BYTES>().0.iter().enumerate() {
            add(&mut sums, data, 8 * number);
        }
        add(&mut sums, &bytes[bytes.len() - STRIPE_BYTES..], 121);
        let start = (bytes.len() as u64).wrapping_mul(LENGTH_FACTOR);
        let folded =
            (0..4).map(|pair| fold(read(sums.as_bytes(), 16 * pair), read(SECRET, 11 + 16 * pair)));
        avalanche(folded.fold(start, u64::wrapping_add))
    }
}

#[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
mod x86 {
    use core::arch::x86_64::*;

    use super::{Ahead, stripes};

    cpufeatures::new!(has_avx2, "avx2");
    // VBMI2 leaves out the early processors that lower their clock for 512-bit multiplies.
    cpufeatures::new!(has_avx512, "avx512f", "avx512vbmi2");

    type Kernel = unsafe fn(&[u8], Ahead) -> u64;

    /// Those that may run here, fastest first.
    #[inline(always)]
    pub fn kernels() -> impl Iterator<Item = Kernel> {
        let widest = has_avx512::get().then_some(avx512 as Kernel);
        widest.into_iter().chain(has_avx2::get().then_some(avx2 as Kernel))
    }

    #[target_feature(enable = "avx2")]
    fn avx2(bytes: &[u8], ahead: Ahead) -> u64 {
        let absorb = |sums, data, key| {
            let keyed = _mm256_xor_si256(data, key);
            let product = _mm256_mul_epu32(keyed, _mm256_srli_epi64::<32>(keyed));
            _mm256_add_epi64(sums, _mm256_add_epi64(product, _mm256_shuffle_epi32::<0x4E>(data)))
        };
        let scramble = |sums, key| {
            let keyed =
                _mm256_xor_si256(_mm256_xor_si256(sums, key), _mm256_srli_epi64::<47>(sums));
            let by = _mm256_set1_epi64x(stripes::SCRAMBLER as i64);
            let high = _mm256_mul_epu32(_mm256_srli_epi64::<32>(keyed), by);
            _mm256_add_epi64(_mm256_mul_epu32(keyed, by), _mm256_slli_epi64::<32>(high))
        };
        stripes::hash::<__m256i, 2>(bytes, ahead, absorb, scramble)
    }

    #[target_feature(enable = "avx512f")]
    fn avx512(bytes: &[u8], ahead: Ahead) -> u64 {
        let absorb = |sums, data, key| {
            let keyed = _mm512_xor_si512(data, key);
            let product = _mm512_mul_epu32(keyed, _mm512_srli_epi64::<32>(keyed));
            _mm512_add_epi64(sums, _mm512_add_epi64(product, _mm512_shuffle_epi32::<0x4E>(data)))
        };
        let scramble = |sums, key| {
            let keyed =
                _mm512_xor_si512(_mm512_xor_si512(sums, key), _mm512_srli_epi64::<47>(sums));
            _mm512_mullox_epi64(keyed, _mm512_set1_epi64(stripes::SCRAMBLER as i64))
        };
        stripes::hash::<__m512i, 1>(bytes, ahead, absorb, scramble)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scalar(bytes: &[u8]) -> u64 {
        let absorb = |sums: [u64; 2], data: [u64; 2], key: [u64; 2]| {
            [0, 1].map(|at| {
                let keyed = data[at] ^ key[at];
                sums[at]
                    .wrapping_add(data[1 - at])
                    .wrapping_add((keyed >> 32) * (keyed << 32 >> 32))
            })
        };
        let scramble = |sums: [u64; 2], key: [u64; 2]| {
            [0, 1].map(|at| (sums[at] ^ sums[at] >> 47 ^ key[at]).wrapping_mul(stripes::SCRAMBLER))
        };
        stripes::hash::<_, 4>(bytes, Ahead::NOTHING, absorb, scramble)
    }

    #[test]
    fn every_path_agrees_with_the_scalar_one() {
        let mut memory = std::vec![0; 9000];
        fastrand::Rng::with_seed(1).fill(&mut memory);
        let wild = Ahead(core::ptr::without_provenance(!0 - 999));
        for bytes in (0..=MOST_SHORT_BYTES).map(|length| &memory[length..2 * length]) {
            assert_eq!(hash(bytes, wild), xxh3_64(bytes));
        }
        for length in (MOST_SHORT_BYTES + 1..2200).chain(8150..8300) {
            let bytes = &memory[length % 61..][..length];
            let expected = scalar(bytes);
            assert_eq!([xxh3_64(bytes), hash(bytes, wild)], [expected; 2], "{length}");
            #[cfg(target_arch = "x86_64")]
            for kernel in x86::kernels() {
                // SAFETY: `kernels` offers only what may run here.
                assert_eq!(unsafe { kernel(bytes, wild) }, expected, "{length}");
            }
        }
    }

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn the_choice_agrees_with_the_standard_library() {
        use std::is_x86_feature_detected as has;
        let expected = usize::from(has!("avx2")) + usize::from(has!("avx512vbmi2"));
        assert_eq!(x86::kernels().count(), expected);
    }
}
