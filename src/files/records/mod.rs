//! File records, and their bytes.

pub(crate) mod inverse;
pub(crate) mod payload;
pub(crate) mod place;
