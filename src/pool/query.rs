//! A set of targets, arranged so that testing a tag costs the same however many there are.
//!
//! The memory holds a header, the rules, a hash table of rule numbers, and a bit filter.
//! 1. Each named relation has one `RELATION` rule, and those come first. It dooms block 0 if the
//!    relation is dropped, and nothing if it is only truncated. Other rules fill from the back.
//! 2. No two rules have the same key; repeated targets keep the lowest first block.
//! 3. The filter has the bit of every named relation number and of every dropped database.
//! 4. Targets that fit in a `OneRelation` fill only the header.

use core::slice;

use static_assertions::{assert_eq_size, const_assert};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use super::descriptors::{Layout, Pool, Presence};
use super::target::{EMPTY_BLOCK, RelationId, Tag, Target};
use crate::region::{Preamble, Signature};
use crate::{Error, ErrorKind, Region};

const SIGNATURE: Signature = Signature { magic: *b"rsndQURY", version: 2 };

/// At most one unwanted descriptor in this many passes the filter.
const FILTER_BITS_PER_TARGET: usize = 32;

/// Forks below this have a place in [`OneRelation`].
const DIRECT_FORKS: usize = 8;

const RELATION: u32 = 0;
const FORK: u32 = 1;
const DATABASE: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Key {
    kind: u32,
    id: RelationId,
    fork: u32,
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Rule {
    key: Key,
    first_block: u32,
}

/// The whole of a query that names one relation, tested with no look-up.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct OneRelation {
    pub id: RelationId,
    /// By fork; the last stands for all higher forks.
    first_blocks: [u32; DIRECT_FORKS + 1],
}

impl OneRelation {
    /// Fills it in place, since a copy would wait for these stores. Gives nothing unless the targets
    /// all name one relation, and only its low forks.
    #[inline]
    fn fill(&mut self, targets: impl Iterator<Item = Target>, presence: Presence) -> Option<()> {
        let (mut id, first_blocks) = (None, &mut self.first_blocks);
        first_blocks.fill(EMPTY_BLOCK);
        for target in targets {
            let named = match target {
                Target::Truncate { tablespace, database, relation, fork, first_block } => {
                    let fork = (fork & presence.fork) as usize;
                    let lowest = first_blocks[..DIRECT_FORKS].get_mut(fork)?;
                    *lowest = first_block.min(*lowest);
                    RelationId::masked(tablespace, database, relation, presence)
                }
                Target::DropRelation { tablespace, database, relation } => {
                    first_blocks.fill(0);
                    RelationId::masked(tablespace, database, relation, presence)
                }
                Target::DropDatabase { .. } => return None,
            };
            if *id.get_or_insert(named) != named {
                return None;
            }
        }
        id.map(|id| self.id = id)
    }

    #[inline(always)]
    pub fn matches(&self, tag: Tag) -> bool {
        let first_block = self.first_blocks[(tag.fork as usize).min(DIRECT_FORKS)];
        (tag.id == self.id) & (tag.block >= first_block)
    }
}

#[derive(Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Header {
    target_count: u32,
    presence: Presence,
    relation_count: u32,
    /// Rules that are not `RELATION` rules.
    other_count: u32,
    database_count: u32,
    /// The last database dropped.
    database: u32,
    has_rules: u32,
    one: OneRelation,
}

assert_eq_size!(Header, [u8; 84]);
assert_eq_size!(Rule, [u8; 24]);

/// The lengths of a query's arrays.
#[derive(Clone, Copy)]
struct Geometry {
    rules: usize,
    slots: usize,
    filter_words: usize,
}

impl Geometry {
    #[inline]
    const fn of(target_count: usize) -> Result<Self, Error> {
        if target_count > Query::MAX_TARGETS {
            return Err(Error::new(ErrorKind::Limit, "there are more than 2^24 targets"));
        }
        // A truncate may add two rules: its relation's and its fork's.
        let rules = 2 * target_count;
        let filter_words = (target_count * FILTER_BITS_PER_TARGET / 32 + 48).next_power_of_two();
        Ok(Self { rules, slots: (2 * rules).next_power_of_two(), filter_words })
    }

    #[inline]
    const fn size_bytes(self) -> usize {
        let arrays = self.rules * size_of::<Rule>() + (self.slots + self.filter_words) * 4;
        (size_of::<Preamble>() + size_of::<Header>() + arrays).next_multiple_of(64)
    }
}

const_assert!(
    matches!(Query::size(Query::SMALL_TARGETS), Ok(size) if size <= Query::SMALL_SIZE_BYTES)
);

/// One bit for each hashed identifier: a clear bit proves that no target names it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Filter<'a> {
    /// A power of two in length.
    words: &'a [u32],
}

impl Filter<'_> {
    /// The golden ratio spreads consecutive identifiers evenly.
    const MULTIPLIER: u32 = 0x9E37_79B1;

    /// Takes a product down to a bit number within the filter.
    #[inline(always)]
    fn shift(&self) -> u32 {
        32 - 5 - self.words.len().trailing_zeros()
    }

    #[inline(always)]
    fn bit(&self, identifier: u32) -> usize {
        (identifier.wrapping_mul(Self::MULTIPLIER) >> self.shift()) as usize
    }

    #[inline(always)]
    pub fn may_hold(&self, identifier: u32) -> bool {
        let bit = self.bit(identifier);
        // SAFETY: the shift leaves fewer bits than number those of `words`.
        let word = unsafe { self.words.get_unchecked(bit / 32) };
        word >> (bit % 32) & 1 != 0
    }
}

/// Any mix of targets, ready to scan for. A scan only reads it, so workers may share one.
#[derive(Clone, Copy, Debug)]
pub struct Query<'a> {
    header: &'a Header,
    rules: &'a [Rule],
    /// Rule numbers from 1, by open addressing. At most half are in use.
    slots: &'a [u32],
    pub(super) filter: Filter<'a>,
}

impl<'a> Query<'a> {
    /// The most targets in one query.
    pub const MAX_TARGETS: usize = 1 << 24;
    /// This many targets fit in [`Query::SMALL_SIZE_BYTES`].
    pub const SMALL_TARGETS: usize = 16;
    /// Enough for any one relation of up to 16 forks, and small enough for the stack.
    pub const SMALL_SIZE_BYTES: usize = 2048;

    /// The bytes that a query of up to `target_count` targets needs: under 90 for each.
    ///
    /// # Errors
    /// There are more than [`Query::MAX_TARGETS`].
    pub const fn size(target_count: usize) -> Result<usize, Error> {
        match Geometry::of(target_count) {
            Ok(geometry) => Ok(geometry.size_bytes()),
            Err(error) => Err(error),
        }
    }

    /// Builds a query for pools of this layout. Targets may repeat and overlap.
    ///
    /// # Errors
    /// The layout is not valid, the region is too small, or there are too many targets.
    pub fn init(region: Region<'a>, layout: &Layout, targets: &[Target]) -> Result<Self, Error> {
        Self::build(region, layout, targets.len(), targets.iter().copied())
    }

    /// `targets` yields at most `target_count`.
    #[inline]
    pub(crate) fn build(
        mut region: Region<'a>,
        layout: &Layout,
        target_count: usize,
        targets: impl Iterator<Item = Target> + Clone,
    ) -> Result<Self, Error> {
        layout.extent()?;
        let geometry = Geometry::of(target_count)?;
        region.require(geometry.size_bytes())?;
        // SAFETY: the region is ours alone, and was just found large enough.
        let bytes = unsafe { slice::from_raw_parts_mut(region.base(), geometry.size_bytes()) };
        let builder = Builder::over(bytes, geometry).ok_or(ErrorKind::Internal)?;
        builder.header.target_count = target_count as u32;
        builder.header.presence = layout.presence();
        match builder.header.one.fill(targets.clone(), layout.presence()) {
            Some(()) => builder.header.relation_count = 1,
            None => builder.add_all(targets),
        }
        region.stamp(SIGNATURE, geometry.size_bytes())?;
        Self::view(region)
    }

    /// Uses a query that was built earlier, or by another process.
    ///
    /// # Errors
    /// The region does not hold a query of this version, or is too small for it.
    pub fn attach(region: Region<'a>) -> Result<Self, Error> {
        Self::view(region.recognise(SIGNATURE)?)
    }

    /// # Safety
    /// As [`Region::from_handle`].
    #[cfg(feature = "capi")]
    #[inline]
    pub(crate) unsafe fn from_handle<T>(handle: *const T) -> Result<Self, Error> {
        // SAFETY: passed on to the caller.
        Self::view(unsafe { Region::from_handle(handle, SIGNATURE)? })
    }

    #[inline]
    fn view(region: Region<'a>) -> Result<Self, Error> {
        // SAFETY: the region is readable during `'a`, and nothing writes a finished query.
        let bytes = unsafe { slice::from_raw_parts(region.base(), region.size_bytes()) };
        let parts = || {
            let (header, rest) =
                Header::ref_from_prefix(bytes.get(size_of::<Preamble>()..)?).ok()?;
            let geometry = Geometry::of(header.target_count as usize).ok()?;
            let (rules, rest) = <[Rule]>::ref_from_prefix_with_elems(rest, geometry.rules).ok()?;
            let (slots, rest) = <[u32]>::ref_from_prefix_with_elems(rest, geometry.slots).ok()?;
            let (words, _) =
                <[u32]>::ref_from_prefix_with_elems(rest, geometry.filter_words).ok()?;
            Some(Self { header, rules, slots, filter: Filter { words } })
        };
        parts().ok_or(Error::damaged("the query is larger than its memory", 0))
    }

    /// Refuses a scan that could not go right.
    #[inline]
    pub(super) fn check(&self, pool: &Pool<'_>, out: &[u32]) -> Result<(), Error> {
        if self.header.presence != pool.presence {
            return Err(Error::argument("the query was built for a layout with other fields"));
        }
        if out.is_empty() {
            return Err(Error::argument("the output array is empty"));
        }
        Ok(())
    }

    #[inline]
    pub(super) fn relation_count(&self) -> u32 {
        self.header.relation_count.min(self.rules.len() as u32)
    }

    /// Each relation that a target names has one number below `relation_count`.
    #[inline]
    pub(super) fn relation(&self, number: u32) -> Option<RelationId> {
        if let Some(one) = self.one_relation() {
            return (number == 0).then_some(one.id);
        }
        let relations = self.rules.get(..self.relation_count() as usize)?;
        Some(relations.get(number as usize)?.key.id)
    }

    #[inline]
    pub(super) fn drops_databases(&self) -> bool {
        self.header.database_count > 0
    }

    /// The database, if the query drops one and names nothing else.
    #[inline]
    pub(super) fn one_database(&self) -> Option<u32> {
        let header = self.header;
        (header.database_count == 1 && header.relation_count == 0).then_some(header.database)
    }

    #[inline]
    pub(super) fn one_relation(&self) -> Option<&'a OneRelation> {
        (self.header.has_rules == 0).then_some(&self.header.one)
    }

    #[inline(always)]
    pub(super) fn matches(&self, tag: Tag) -> bool {
        if let Some(one) = self.one_relation() {
            return one.matches(tag);
        }
        let dooms = |kind, id, fork| {
            let found = find(self.rules, self.slots, Key { kind, id, fork }).ok();
            Some(tag.block >= self.rules.get(found?)?.first_block)
        };
        let database = RelationId::of_database(tag.id.database);
        (self.drops_databases() && dooms(DATABASE, database, 0).is_some())
            || dooms(RELATION, tag.id, 0)
                .is_some_and(|dropped| dropped || dooms(FORK, tag.id, tag.fork) == Some(true))
    }
}

/// The number of the key's rule, or else the free slot where it belongs.
#[inline(always)]
fn find(rules: &[Rule], slots: &[u32], key: Key) -> Result<usize, usize> {
    let home = key.id.hash(u64::from(key.fork) << 2 | u64::from(key.kind)) as usize;
    for step in 0..slots.len() {
        let slot = home.wrapping_add(step) & (slots.len() - 1);
        let Some(number) = (slots[slot] as usize).checked_sub(1) else { return Err(slot) };
        if rules.get(number).is_some_and(|rule| rule.key == key) {
            return Ok(number);
        }
    }
    Err(0)
}

struct Builder<'a> {
    header: &'a mut Header,
    rules: &'a mut [Rule],
    slots: &'a mut [u32],
    filter: &'a mut [u32],
}

impl<'a> Builder<'a> {
    #[inline]
    fn over(bytes: &'a mut [u8], geometry: Geometry) -> Option<Self> {
        let (preamble, rest) = bytes.split_at_mut_checked(size_of::<Preamble>())?;
        let (header, rest) = Header::mut_from_prefix(rest).ok()?;
        let (rules, rest) = <[Rule]>::mut_from_prefix_with_elems(rest, geometry.rules).ok()?;
        let (slots, rest) = <[u32]>::mut_from_prefix_with_elems(rest, geometry.slots).ok()?;
        let (filter, _) = <[u32]>::mut_from_prefix_with_elems(rest, geometry.filter_words).ok()?;
        preamble.fill(0);
        header.zero();
        Some(Self { header, rules, slots, filter })
    }

    #[inline(never)]
    fn add_all(mut self, targets: impl Iterator<Item = Target>) {
        self.header.has_rules = 1;
        self.slots.fill(0);
        self.filter.fill(0);
        targets.for_each(|target| self.add(target));
    }

    fn add(&mut self, target: Target) {
        let presence = self.header.presence;
        match target {
            Target::Truncate { tablespace, database, relation, fork, first_block } => {
                let id = RelationId::masked(tablespace, database, relation, presence);
                let fork = fork & presence.fork;
                self.add_relation(id, EMPTY_BLOCK);
                self.add_rule(Key { kind: FORK, id, fork }, first_block);
            }
            Target::DropRelation { tablespace, database, relation } => {
                self.add_relation(RelationId::masked(tablespace, database, relation, presence), 0);
            }
            Target::DropDatabase { database } => {
                let database = database & presence.database;
                let key = Key { kind: DATABASE, id: RelationId::of_database(database), fork: 0 };
                self.header.database_count += u32::from(self.add_rule(key, 0));
                self.header.database = database;
                self.add_to_filter(database);
            }
        }
    }

    fn add_relation(&mut self, id: RelationId, first_block: u32) {
        self.add_rule(Key { kind: RELATION, id, fork: 0 }, first_block);
        self.add_to_filter(id.relation);
    }

    fn add_to_filter(&mut self, identifier: u32) {
        let bit = Filter { words: self.filter }.bit(identifier);
        self.filter[bit / 32] |= 1 << (bit % 32);
    }

    /// Returns whether the key is new.
    fn add_rule(&mut self, key: Key, first_block: u32) -> bool {
        let slot = match find(self.rules, self.slots, key) {
            Ok(number) => {
                let rule = &mut self.rules[number];
                rule.first_block = rule.first_block.min(first_block);
                return false;
            }
            Err(slot) => slot,
        };
        let number = if key.kind == RELATION {
            self.header.relation_count += 1;
            self.header.relation_count as usize - 1
        } else {
            self.header.other_count += 1;
            self.rules.len() - self.header.other_count as usize
        };
        self.rules[number] = Rule { key, first_block };
        self.slots[slot] = number as u32 + 1;
        true
    }
}
