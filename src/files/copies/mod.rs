//! Roots that were copied with file operations unfinished.

pub(crate) mod origin;
mod translate;
