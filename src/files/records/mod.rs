//! File records, and their bytes.

pub(super) mod inverse;
pub(super) mod payload;
