//! Reading one transaction's records without the mutex.

use std::vec::Vec;

use crossbeam_epoch::Guard;
use zerocopy::{FromBytes, IntoBytes};

use super::chain::{ChainId, Family};
use super::ledger::Books;
use super::table::Stage;
use crate::os::error::Result;
use crate::os::memory;
use crate::store::log::Segment;
use crate::undo::Record;
use crate::undo::record::{HEADER_BYTES, Header};

/// Its user holds a lease, or owns the transaction, so the segments are not reused meanwhile.
pub(crate) struct Reader<'b> {
    books: &'b Books,
    xid: u64,
    last_read: Segment,
    guard: Guard,
    records_read: u64,
}

impl<'b> Reader<'b> {
    pub fn new(books: &'b Books, xid: u64) -> Self {
        let (last_read, guard) = (Segment::default(), crossbeam_epoch::pin());
        Self { books, xid, last_read, guard, records_read: 0 }
    }

    /// Copies a record to the end of `buffer`, and checks the copy.
    #[inline]
    pub fn read<'r>(&mut self, position: u64, buffer: &'r mut Vec<u64>) -> Result<Record<'r>> {
        let (number, offset) = self.books.log.split(position);
        if number != self.last_read.number || offset >= self.last_read.length {
            self.last_read = self.books.lock()?.segments.segment_at(position)?;
            self.guard.repin();
        }
        self.copy(position, buffer)
    }

    #[inline(always)]
    fn copy<'r>(&mut self, position: u64, buffer: &'r mut Vec<u64>) -> Result<Record<'r>> {
        let log = &self.books.log;
        // SAFETY: the bytes are before the end, in a segment that the transaction holds.
        let bytes = unsafe { log.bytes(self.last_read, position, &self.guard)? };
        let size_bytes = Header::ref_from_prefix(bytes).map_or(0, |(header, _)| header.size_bytes);
        let count = (size_bytes as usize).max(HEADER_BYTES).div_ceil(8);
        let words =
            <[u64]>::ref_from_prefix_with_elems(bytes, count).map_or(&[][..], |(words, _)| words);
        let start = buffer.len();
        memory::grow(buffer, words.len())?;
        buffer.extend_from_slice(words);
        self.records_read += 1;
        let damage = |error| log.damage(error, self.last_read.extent, position);
        let record =
            Record::decode(buffer[start..].as_bytes(), position, log.mode.salt).map_err(damage)?;
        if record.xid() != self.xid {
            return Err(damage(crate::Error::damaged("a link leads into another transaction", 0)));
        }
        if record.links().is_empty() && Family::of_kind(record.kind()).is_some() {
            return Err(damage(crate::Error::damaged("a record has no key", 0)));
        }
        Ok(record)
    }

    /// Checks that the record last read, to which a key's entry led, is on that key. Undoing any
    /// other would leave the key pending for ever.
    #[inline]
    pub fn expect_key(&self, record: &Record<'_>, key: u64) -> Result<()> {
        if record.keys().contains(&key) {
            return Ok(());
        }
        let error = crate::Error::damaged("a key's link leads to another key's record", 0);
        Err(self.books.log.damage(error, self.last_read.extent, record.position()))
    }

    /// A key's newest pending record, or its oldest. It needs no lease, since it holds the mutex.
    pub fn on_key<'r>(
        &mut self,
        key: u64,
        family: Family,
        is_oldest: bool,
        buffer: &'r mut Vec<u64>,
    ) -> Result<Option<Record<'r>>> {
        let mut ledger = self.books.lock()?;
        let mut position = match ledger.table.stage(self.xid) {
            Stage::FREE => 0,
            _ => ledger.newest(key, ChainId { xid: self.xid, family })?,
        };
        if position == 0 {
            return Ok(None);
        }
        loop {
            let record = is_oldest.then(|| ledger.segments.read(position, &self.guard));
            let link = record.transpose()?.and_then(|record| {
                let mut links = record.keys().iter().zip(record.links());
                links.find(|&(&own, _)| own == key).map(|(_, &older)| older)
            });
            let Some(older @ 1..) = link else { break };
            position = older;
        }
        self.last_read = ledger.segments.segment_at(position)?;
        buffer.clear();
        let record = self.copy(position, buffer)?;
        self.expect_key(&record, key).map(|()| Some(record))
    }

    /// Visits the records of these families, newest first, until `visit` gives false or the
    /// transaction ends. It needs no lease, since it copies each record under the mutex.
    pub fn walk(
        mut self,
        families: &[Family],
        mut visit: impl FnMut(Family, &Record<'_>) -> Result<bool>,
    ) -> Result<()> {
        let (mut next, mut buffer) = ([u64::MAX; 2], Vec::new());
        loop {
            let mut ledger = self.books.lock()?;
            let candidates = families.iter().map(|&family| {
                let head = ledger.table.chain(ChainId { xid: self.xid, family }).head;
                (head.min(next[family as usize]), family)
            });
            let Some((position @ 1.., family)) = candidates.max_by_key(|found| found.0) else {
                return Ok(());
            };
            self.last_read = ledger.segments.segment_at(position)?;
            buffer.clear();
            let record = self.copy(position, &mut buffer)?;
            drop(ledger);
            self.guard.repin();
            next[family as usize] = record.previous();
            if !visit(family, &record)? {
                return Ok(());
            }
        }
    }
}

impl Drop for Reader<'_> {
    fn drop(&mut self) {
        self.books.log.count_read(self.records_read);
    }
}
