//! A filter over the keys of one family that may have a pending record, so that most reads of a
//! busy store need not look at the key index.
//! 1. A key is entered before its record takes effect.
//! 2. It is emptied only while no chain has records. After a recovery, every key passes until then.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

const WORDS: usize = 64;
/// Fewer keys than this are not worth the emptying.
const FEW: u32 = 32;

/// Only the holder of the store's mutex changes it.
#[repr(C)]
pub(super) struct Taken {
    words: [AtomicU64; WORDS],
    bits_set: AtomicU32,
}

impl Taken {
    #[inline(always)]
    fn place(&self, key: u64) -> (&AtomicU64, u64) {
        let bit = key.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (64 - (64 * WORDS).ilog2());
        (&self.words[bit as usize / 64], 1 << (bit % 64))
    }

    #[inline(always)]
    pub fn may_have(&self, key: u64) -> bool {
        let (word, bit) = self.place(key);
        word.load(Acquire) & bit != 0
    }

    #[inline(always)]
    pub fn add(&self, key: u64) {
        let (word, bit) = self.place(key);
        if word.load(Relaxed) & bit == 0 {
            word.store(word.load(Relaxed) | bit, Release);
            self.bits_set.store(self.bits_set.load(Relaxed) + 1, Relaxed);
        }
    }

    pub fn add_every_key(&self) {
        self.words.iter().for_each(|word| word.store(u64::MAX, Release));
        self.bits_set.store(64 * WORDS as u32, Relaxed);
    }

    #[inline(always)]
    pub fn empty(&self) {
        if self.bits_set.load(Relaxed) >= FEW {
            self.words.iter().for_each(|word| word.store(0, Release));
            self.bits_set.store(0, Relaxed);
        }
    }
}
