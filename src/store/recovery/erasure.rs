//! Taking the bytes of ended transactions out of the log, while the store is in use.
//!
//! A checkpoint comes first, so that no recovery will read them. Free extents are then emptied
//! whole, and the others record by record.

use super::checkpoint::Checkpoints;
use crate::os::error::Result;
use crate::store::transactions::Books;

/// `flags` are those of the checkpoint.
pub(super) fn erase(books: &Books, checkpoints: &Checkpoints, flags: u32) -> Result<()> {
    books.log.check_writable()?;
    let _turn = checkpoints.turn(books)?;
    let mut ledger = books.lock()?;
    let Some(endings) = ledger.segments.unerased_endings() else { return Ok(()) };
    ledger.segments.move_to_front();
    let (mut unfinished, end) = (ledger.table.xids(), books.log.end());
    drop(ledger);
    unfinished.sort_unstable();
    let saved = checkpoints.take(books, flags, books.log.mode.is_power)?;
    checkpoints.write_hint(books)?;
    // The file must stay long enough for every segment that a checkpoint's transaction holds.
    while saved.transactions == 0 && books.lock()?.segments.cut()? {}
    books.lock()?.segments.empty_surplus()?;

    let (newest, length) = books.log.split(end);
    for extent in 0.. {
        let mut ledger = books.lock()?;
        if extent >= ledger.segments.extents() {
            ledger.segments.note_erased(endings);
            break;
        }
        let Some((mut segment, before)) = ledger.segments.begin_erasing(extent)? else { continue };
        drop(ledger);
        let erased = match segment.number.cmp(&newest) {
            std::cmp::Ordering::Greater => Ok(before),
            order => {
                segment.length = if order.is_eq() { length } else { segment.length };
                // SAFETY: the extent is held until `end_erasing`, the turn is ours, and the
                // checkpoint is newer than the list.
                unsafe { books.log.erase(segment, before, &unfinished) }
            }
        };
        books.lock()?.segments.end_erasing(extent, *erased.as_ref().unwrap_or(&before));
        erased?;
    }
    Ok(())
}
