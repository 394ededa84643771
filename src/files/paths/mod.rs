//! From paths to directory entries and keys.

pub(crate) mod directories;
pub(crate) mod keys;
pub(crate) mod resolve;
