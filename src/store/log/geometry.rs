//! The sizes of a store.

use static_assertions::assert_eq_size;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The most transactions that may be open, prepared or undrained at once.
pub const MAX_TRANSACTIONS: usize = 4096;

/// The sizes that a store is made with, and keeps.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Geometry {
    /// A power of two; on a real disk, at least a page.
    pub segment_bytes: u32,
    /// How much log a checkpoint follows. A hint follows a 256th of that.
    pub checkpoint_bytes: u32,
    /// The most transactions that may be unfinished at once.
    pub transactions: u32,
    /// The buckets in the key index's first level.
    pub first_buckets: u32,
}

assert_eq_size!(Geometry, [u8; 16]);

impl Geometry {
    pub(crate) const STANDARD: Self = Self {
        segment_bytes: 4 << 20,
        checkpoint_bytes: 8 << 20,
        transactions: MAX_TRANSACTIONS as u32,
        first_buckets: 256,
    };

    pub(crate) fn is_sound(&self) -> bool {
        self.segment_bytes.is_power_of_two()
            && (1 << 10..=Self::STANDARD.segment_bytes).contains(&self.segment_bytes)
            && (1..=Self::STANDARD.transactions).contains(&self.transactions)
            && (1..=Self::STANDARD.first_buckets).contains(&self.first_buckets)
    }
}
