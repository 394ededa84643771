//! Choosing the records to undo next, for one key or for a whole chain.
//! 1. A key's records are offered newest first.
//! 2. A record that ties several keys together is reached only by unwinding its chain from the head.
//! 3. Nothing here changes what is pending: that waits until the inverse has succeeded.

use super::key_index::{Chain, Hit, KeyIndex};
use crate::Error;

/// How a record is joined to older ones.
#[derive(Clone, Copy)]
pub(crate) struct Links<'a> {
    pub previous: u64,
    pub keys: &'a [u64],
    /// For each key, its previous record in the chain, or 0.
    pub older: &'a [u64],
}

/// A cursor over pending records. The caller reads the record at `position` and hands its links
/// to `advance`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Pending {
    pub chain: usize,
    next: u64,
    /// The lowest position to offer. At least 1.
    lowest: u64,
    mode: u64,
}

const WHOLE_CHAIN: u64 = 0;
const KEY_AT_NEWEST: u64 = 1;
const KEY: u64 = 2;

impl Pending {
    /// The records that settle the key whose newest record is `hit`.
    pub fn on_key(hit: Hit) -> Self {
        Self { chain: hit.chain, next: hit.position, lowest: 1, mode: KEY_AT_NEWEST }
    }

    /// The pending records of a chain from `from` down to `lowest`.
    pub fn in_chain(chain: usize, from: u64, lowest: u64) -> Self {
        Self { chain, next: from, lowest: lowest.max(1), mode: WHOLE_CHAIN }
    }

    #[inline]
    pub fn position(&self) -> Option<u64> {
        (self.next >= self.lowest).then_some(self.next)
    }

    /// If the cursor is unwinding its chain: the head once all that it has offered is settled.
    #[inline]
    pub fn head(&self) -> Option<u64> {
        (self.mode == WHOLE_CHAIN).then_some(self.next)
    }

    /// Moves past the record at `position`, and says whether it is to be applied.
    #[inline]
    pub fn advance(&mut self, links: Links<'_>, index: &KeyIndex<'_>) -> Result<bool, Error> {
        let at = self.chain;
        self.advance_with(links, &index.chains[at], |key| index.newest(key, at))
    }

    /// `advance`, for a caller that reaches the index only when it must: `newest` gives a key's
    /// newest pending record in this chain, or 0.
    #[inline]
    pub fn advance_with<E: From<Error>>(
        &mut self,
        links: Links<'_>,
        chain: &Chain,
        newest: impl FnOnce(u64) -> Result<u64, E>,
    ) -> Result<bool, E> {
        let position = self.next;
        let (Some(&key), Some(&older)) = (links.keys.first(), links.older.first()) else {
            return Err(Error::damaged("a chain holds a record with no key", position).into());
        };
        if self.mode == WHOLE_CHAIN {
            self.next = links.previous;
            return Ok(chain.flags & Chain::HAS_GAPS == 0 || newest(key)? >= position);
        }
        match (links.keys.len(), self.mode) {
            (1, _) => (self.next, self.mode) = (older, KEY),
            (_, KEY_AT_NEWEST) => *self = Self::in_chain(self.chain, chain.head, position),
            // What was offered must be settled before the chain is unwound, or it would come twice.
            _ => self.next = 0,
        }
        Ok(links.keys.len() == 1)
    }
}
