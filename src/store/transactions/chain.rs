//! Which chain a record belongs to, and the records that belong to none.

use std::vec::Vec;

use zerocopy::{FromBytes, IntoBytes};

use crate::store::log::control_record;
use crate::undo::key_index::Chain;
use crate::undo::record::HEADER_BYTES;
use crate::undo::{FIRST_HOST_KIND, KIND_PAGE_IMAGE, NewRecord, Record};

/// The payload is the GID.
pub(super) const KIND_PREPARE: u16 = 2;
pub(crate) const KIND_COMMIT: u16 = 3;
/// Only a prepared transaction's abort is logged: any other is aborted for want of a decision.
pub(super) const KIND_ABORT: u16 = 4;
pub(crate) const KIND_MARK: u16 = 5;
/// Says whose transaction it is. Only a first record has this kind.
pub(super) const KIND_ABOUT: u16 = 7;
/// Kinds from this one up to the host's belong to the `Files` family.
pub(crate) const FIRST_FILE_KIND: u16 = 16;

/// An xid is a sequence number, above its transaction's place in the table.
#[inline(always)]
pub(crate) fn slot_of(xid: u64) -> usize {
    usize::from(xid as u16)
}

#[inline(always)]
pub(crate) fn sequence_of(xid: u64) -> u64 {
    xid >> u16::BITS
}

#[inline(always)]
pub(crate) fn xid_of(sequence: u64, slot: usize) -> u64 {
    sequence << u16::BITS | slot as u64
}

/// Whether so many records, or bytes for their marks, could belong to the largest log.
pub(super) fn is_possible_count(count: u64) -> bool {
    count >> 40 == 0
}

/// Who undoes a record. Families share no keys, so each chain is undone without the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Family {
    Host = 0,
    Files = 1,
}

impl Family {
    pub const ALL: [Self; 2] = [Self::Host, Self::Files];

    /// `None` for a record that undoes nothing.
    #[inline(always)]
    pub fn of_kind(kind: u16) -> Option<Self> {
        match kind {
            KIND_PAGE_IMAGE | FIRST_HOST_KIND.. => Some(Self::Host),
            FIRST_FILE_KIND.. => Some(Self::Files),
            _ => None,
        }
    }

    /// Whether a chain, as the key index numbers it, is of this family.
    #[inline(always)]
    pub(super) fn has(self, number: usize) -> bool {
        number % Self::ALL.len() == self as usize
    }
}

/// One transaction's records of one family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ChainId {
    pub xid: u64,
    pub family: Family,
}

impl ChainId {
    pub fn all_of(xid: u64) -> [Self; 2] {
        Family::ALL.map(|family| Self { xid, family })
    }

    /// The chain that a mark is about.
    pub fn marked_by(mark: &Record<'_>) -> Self {
        Self { xid: mark.xid(), family: Family::ALL[mark.offset() as usize % 2] }
    }

    /// What the key index calls it.
    #[inline(always)]
    pub(super) fn number(self) -> usize {
        Family::ALL.len() * slot_of(self.xid) + self.family as usize
    }

    #[inline(always)]
    pub(super) fn slot_of_number(number: usize) -> usize {
        number / Family::ALL.len()
    }
}

/// A record that says that others are settled. Its `previous` is the chain's new head.
pub(super) struct Mark<'a> {
    pub head: u64,
    pub has_gaps: bool,
    pub records: u64,
    pub promised_bytes: u64,
    /// Keys, each with its newest record that is still pending.
    pub lowered: &'a [[u64; 2]],
}

impl<'a> Mark<'a> {
    /// The size of a mark that settles one record alone.
    #[inline(always)]
    pub fn bytes_for(key_count: usize) -> u64 {
        (HEADER_BYTES + 16 + 16 * key_count) as u64
    }

    pub fn parse(record: &Record<'a>) -> Option<Self> {
        let &[[records, promised_bytes], ref lowered @ ..] =
            <[[u64; 2]]>::ref_from_bytes(record.payload()).ok()?
        else {
            return None;
        };
        let (head, has_gaps) = (record.previous(), record.offset() & 2 != 0);
        let mark = Self { head, has_gaps, records, promised_bytes, lowered };
        is_possible_count(records | promised_bytes).then_some(mark)
    }
}

/// The next mark, as it is gathered.
pub(super) struct NewMark(Vec<[u64; 2]>);

impl NewMark {
    pub fn new() -> Self {
        Self(std::vec![[0; 2]])
    }

    #[inline(always)]
    pub fn lower(&mut self, key: u64, older: u64) {
        self.0.push([key, older]);
    }

    pub fn record(&mut self, family: Family, chain: &Chain, promised_bytes: u64) -> NewRecord<'_> {
        self.0[0] = if chain.head == 0 { [0, 0] } else { [chain.records, promised_bytes] };
        let offset = family as u32 | (chain.flags & Chain::HAS_GAPS) << 1;
        control_record(KIND_MARK, offset, self.0.as_bytes())
    }
}
