//! Who began a transaction, when, and what they called it.
//!
//! Shared memory knows that of any open transaction. One that has a label, or starts with a file
//! operation, also says it in its first record, which outlasts its process.

use std::vec::Vec;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::os::presence::Who;

/// The longest label.
pub const MAX_LABEL_BYTES: usize = 200;

/// In the record's `offset`: the label is the GID that the transaction will be prepared as.
pub(super) const LABEL_IS_GID: u32 = 1;

/// The label follows it.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct About {
    /// Nanoseconds since 1970.
    pub began: u64,
    pub who: Who,
}

impl About {
    pub(super) fn encode(&self, label: &[u8]) -> Vec<u8> {
        [self.as_bytes(), label].concat()
    }

    pub(super) fn parse(payload: &[u8]) -> Option<(Self, Vec<u8>)> {
        let (about, label) = Self::read_from_prefix(payload).ok()?;
        (label.len() <= MAX_LABEL_BYTES).then(|| (about, label.to_vec()))
    }
}
