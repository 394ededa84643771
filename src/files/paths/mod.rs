//! From paths to directory entries and keys.

pub(super) mod directories;
pub(super) mod keys;
pub(super) mod resolve;
