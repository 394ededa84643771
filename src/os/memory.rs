//! Running out of memory is an error, where Rust would end the process.
//!
//! Whatever grows with the input asks here first. Each request also checks for some memory to
//! spare, which covers the small, bounded allocations that are made until the next request.

use std::collections::{HashMap, TryReserveError};
use std::hash::Hash;
use std::vec::Vec;

use super::disk::Errno;
use super::error::{Error, Result};

/// A caller asks again before it has taken this much.
pub(crate) const UNASKED_BYTES: usize = 64 << 10;
const SPARE_BYTES: usize = 1 << 20;

pub(crate) fn exhausted(_: TryReserveError) -> Error {
    Error::io(Errno::NOMEM, "allocating memory")
}

/// Fails unless `size_bytes` can be allocated, and some more.
pub(crate) fn ask(size_bytes: usize) -> Result<()> {
    let mut trial = Vec::<u8>::new();
    trial.try_reserve_exact(size_bytes.saturating_add(SPARE_BYTES)).map_err(exhausted)?;
    std::hint::black_box(trial);
    Ok(())
}

/// Makes room for `more` items.
#[inline]
pub(crate) fn grow<T>(items: &mut Vec<T>, more: usize) -> Result<()> {
    if items.capacity() - items.len() >= more {
        return Ok(());
    }
    items.try_reserve(more).map_err(exhausted)?;
    if items.capacity() * size_of::<T>() > UNASKED_BYTES { ask(0) } else { Ok(()) }
}

/// Makes room for `more` entries.
#[inline]
pub(crate) fn grow_map<K: Eq + Hash, V>(map: &mut HashMap<K, V>, more: usize) -> Result<()> {
    map.try_reserve(more).map_err(exhausted)
}

pub(crate) fn filled<T: Clone>(item: T, count: usize) -> Result<Vec<T>> {
    let mut items = Vec::new();
    grow(&mut items, count)?;
    items.resize(count, item);
    Ok(items)
}
