//! The rules that the tracker and the store both keep.

use super::key_index::{Chain, Hit, KeyIndex, Witness};
use crate::{Error, ErrorKind};

/// A record takes keys that are free or its own chain's. Fills `older` with each key's newest
/// record, or 0, and stops at one that another chain holds. Only `rivals` share the chain's keys.
#[inline(always)]
pub(crate) fn take_keys<W: Witness>(
    index: &KeyIndex<'_, W>,
    keys: &[u64],
    chain: usize,
    rivals: impl Fn(usize) -> bool,
    older: &mut [u64],
) -> Result<Option<(u64, Hit)>, Error> {
    for (&key, older) in keys.iter().zip(older) {
        match index.find(key, &rivals)? {
            Some(hit) if hit.chain != chain => return Ok(Some((key, hit))),
            hit => *older = hit.map_or(0, |hit| hit.position),
        }
    }
    Ok(None)
}

/// A key with a pending record is never handed to newer work.
pub(crate) fn refusal(holder_is_aborted: bool) -> ErrorKind {
    if holder_is_aborted { ErrorKind::UndoPending } else { ErrorKind::Conflict }
}

/// Whether a record is pointless if its key's newest record restores the same value. That holds
/// only for one key, and only if the older record lies at or after the newest savepoint.
#[inline(always)]
pub(crate) fn may_skip(is_value: bool, older: &[u64], savepoint: u64) -> bool {
    is_value && matches!(*older, [older] if older >= savepoint.max(1))
}

/// A record stops being pending once its inverse is confirmed. At the chain's head, the head falls
/// to `previous`; anywhere else it leaves a gap.
#[inline(always)]
pub(crate) fn confirm(chain: &mut Chain, previous: u64, at_head: bool) {
    chain.records = chain.records.saturating_sub(1);
    match at_head {
        true => chain.head = previous,
        false => chain.flags |= Chain::HAS_GAPS,
    }
}
