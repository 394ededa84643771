//! Erasing records from among others, which must stay readable.
//!
//! An erased record keeps its header, so that a walk can step over it. Its checksum first gives way
//! to a *seal*, which covers the header alone, and only then does the rest become zeros. The seal
//! is one aligned word, so a crash leaves the record either whole or sealed.

use std::vec::Vec;

use xxhash_rust::xxh3::xxh3_64_with_seed;
use zerocopy::{FromBytes, IntoBytes};

use super::file::{FILE, Log, Segment, stride_of};
use crate::os::error::{Doing, Result};
use crate::undo::Record;
use crate::undo::record::{HEADER_BYTES, Header};

/// How far a segment has been erased.
#[derive(Clone, Copy, Default)]
pub(crate) struct Erased {
    pub length: u64,
    /// The transaction whose records were spared: 0 if none were, and all ones if several's.
    pub spared: u64,
}

impl Log {
    fn seal_of(&self, header: &Header, position: u64) -> u64 {
        xxh3_64_with_seed(&header.as_bytes()[8..], !position ^ self.mode.salt)
    }

    /// The room that the erased record at the start of `bytes` takes, if it is one.
    pub fn stride_of_erased(&self, bytes: &[u8], position: u64) -> Option<u64> {
        let (header, _) = Header::read_from_prefix(bytes).ok()?;
        let stride = (header.size_bytes as usize).next_multiple_of(8);
        let is_sealed = header.checksum == self.seal_of(&header, position);
        (is_sealed && (HEADER_BYTES..=bytes.len()).contains(&stride)).then_some(stride as u64)
    }

    /// Erases a segment's records, but for those of the transactions `unfinished`, which is sorted.
    ///
    /// # Safety
    /// The segment is not reused meanwhile, no one else erases, and the checkpoint knows that every
    /// other transaction in it has ended.
    pub unsafe fn erase(
        &self,
        segment: Segment,
        before: Erased,
        unfinished: &[u64],
    ) -> Result<Erased> {
        let is_spared = |xid| unfinished.binary_search(&xid).is_ok();
        let is_current = before.spared == 0 || is_spared(before.spared);
        let (mut done, mut doomed) =
            (if is_current { before } else { Erased::default() }, Vec::new());
        let (start, guard) = (segment.number * self.segment_bytes(), crossbeam_epoch::pin());
        while done.length < segment.length {
            let position = start + done.length;
            // SAFETY: the bytes are before the end, and only this call changes those.
            let bytes = unsafe { self.bytes(segment, position, &guard)? };
            let stride = match self.stride_of_erased(bytes, position) {
                Some(stride) => stride,
                None => Record::decode(bytes, position, self.mode.salt)
                    .map(|record| stride_of(&record))
                    .map_err(|error| self.damage(error, segment.extent, position))?,
            };
            let Ok((header, body)) = Header::read_from_prefix(&bytes[..stride as usize]) else {
                break;
            };
            if is_spared(header.xid) {
                let is_only = done.spared == 0 || done.spared == header.xid;
                done.spared = if is_only { header.xid } else { u64::MAX };
            } else if body.iter().any(|&byte| byte != 0) {
                doomed.push((position, self.seal_of(&header, position), body.len()));
            }
            done.length += stride;
        }
        let Some(longest) = doomed.iter().map(|record| record.2).max() else { return Ok(done) };
        let (zeros, first) = (std::vec![0; longest], self.file_offset(segment.extent, 0));
        self.file().claim(first, segment.length).doing("reserving space", FILE)?;
        for &(position, seal, _) in &doomed {
            // SAFETY: no one reads an ended transaction's record but to step over it.
            unsafe { self.put_word(segment.extent, position, seal, &guard)? };
        }
        if self.mode.is_power {
            self.sync_again()?;
        }
        for (position, _, length) in doomed {
            let body = position + HEADER_BYTES as u64;
            // SAFETY: as above.
            unsafe { self.put(segment.extent, body, &zeros[..length], &guard)? };
        }
        Ok(done)
    }
}
