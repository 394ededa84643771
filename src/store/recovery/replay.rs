//! Replaying the log's tail, and telling a torn end from damage.

use zerocopy::{FromBytes, IntoBytes};

use super::trust::Trust;
use crate::os::error::{Doing, Error, Result};
use crate::store::log::{self, KIND_NEXT_SEGMENT, Log, MAX_EXTENTS, Segment, stride_of};
use crate::store::transactions::{ChainId, KIND_COMMIT, KIND_MARK, Ledger};
use crate::undo::Record;
use crate::undo::record::Header;

fn extents_in_file(log: &Log) -> Result<u32> {
    let size_bytes = log.file().size_bytes().doing("reading", log::FILE)?;
    Ok((size_bytes / log.segment_bytes()).min(MAX_EXTENTS.into()) as u32)
}

/// Reading a mapping beyond the end of its file would be a SIGBUS.
pub(super) fn check_log_size(ledger: &mut Ledger<'_>, is_lenient: bool) -> Result<()> {
    let log = ledger.log();
    let size_bytes = || log.file().size_bytes().doing("reading", log::FILE);
    while let Some(extent) = ledger.segments.fit_to(size_bytes()?) {
        if !is_lenient {
            let error = Error::damaged("the log is shorter than its checkpoint says", log::FILE);
            return Err(error.at(log.file_offset(extent, 0)));
        }
        ledger.segments.allocate(extent)?;
    }
    Ok(())
}

/// Returns how many records that was.
pub(super) fn replay(ledger: &mut Ledger<'_>, trust: &Trust) -> Result<u64> {
    let (log, mut indexed_to) = (ledger.log(), trust.indexed_to);
    // A mark may not have reached the index, and it lowers the entries of later records.
    let finish_mark = |ledger: &mut Ledger<'_>, id| {
        ledger.widen(id, !trust.everything);
        ledger.finish_mark(id)
    };
    for id in ledger.table.xids().into_iter().flat_map(ChainId::all_of) {
        indexed_to = if ledger.table.undoing(id).mark == 0 { indexed_to } else { 0 };
        finish_mark(ledger, id)
            .or_else(|error| if trust.is_lenient { Ok(()) } else { Err(error) })?;
    }
    let (mut count, mut guard) = (0, crossbeam_epoch::pin());
    while let Some((record, extent)) = ledger.segments.unpassed(&guard)? {
        let (kind, next_extent) = (record.kind(), record.offset());
        if kind == KIND_NEXT_SEGMENT && next_extent >= extents_in_file(log)? {
            if log.mode.is_read_only || next_extent >= MAX_EXTENTS {
                break;
            }
            ledger.segments.allocate(next_extent)?;
            check_log_size(ledger, false)?;
        }
        // Only the record that ends a segment may reach that far.
        let stride = if kind == KIND_NEXT_SEGMENT { 0 } else { stride_of(&record) as usize };
        if !log.fits(record.position(), stride) {
            break;
        }
        indexed_to = if kind == KIND_MARK { 0 } else { indexed_to };
        ledger.replay(&record, extent, record.position() < indexed_to)?;
        match kind {
            KIND_MARK => finish_mark(ledger, ChainId::marked_by(&record))?,
            KIND_COMMIT => ledger.release(record.xid()),
            KIND_NEXT_SEGMENT => guard.repin(),
            _ => {}
        }
        count += 1;
    }
    log.count_read(count);
    Ok(count)
}

/// Whether a whole record lies after the end, and shows that the log once went on: because it
/// says that the log was synced past the end, or with `is_any` by being there.
pub(super) fn goes_on(log: &Log, mut extent: u32, is_any: bool) -> Result<bool> {
    let (end, extents) = (log.end(), extents_in_file(log)?);
    let short_bytes = log.file().size_bytes().doing("reading", log::FILE)?;
    // Payloads can look like headers, so the bytes checksummed are bounded too.
    let (mut start, mut budget_bytes) = (end, 64 * log.segment_bytes());
    'segments: for _ in 0..extents.max(1) {
        let length = if extents == 0 { short_bytes } else { u64::MAX };
        let words = log.copy_out(Segment { number: 0, extent, length }, start)?;
        for (at, position) in (0..words.len()).zip((start..).step_by(8)) {
            let bytes = words[at..].as_bytes();
            let Ok((header, _)) = Header::ref_from_prefix(bytes) else { break };
            let is_likely = header.kind != 0
                && header.flags < 4
                && matches!((header.distance % 8, header.distance), (0, _) | (_, u32::MAX))
                && header.previous < position
                && header.size_bytes as usize <= bytes.len();
            if !is_likely {
                continue;
            }
            let Some(left) = budget_bytes.checked_sub(header.size_bytes.into()) else {
                break 'segments;
            };
            budget_bytes = left;
            let Ok(record) = Record::decode(bytes, position, log.mode.salt) else { continue };
            if is_any
                || (header.distance != u32::MAX
                    && position.saturating_sub(header.distance.into()) > end)
            {
                return Ok(true);
            }
            if record.kind() == KIND_NEXT_SEGMENT && record.offset() < extents {
                (extent, start) =
                    (record.offset(), (log.split(position).0 + 1) * log.segment_bytes());
                continue 'segments;
            }
        }
        break;
    }
    Ok(false)
}
