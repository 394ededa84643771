//! Roots that were copied with file operations unfinished.

pub(super) mod origin;
mod translate;
