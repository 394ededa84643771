//! Replaying the log's tail, and telling a torn end from damage.

use std::sync::atomic::Ordering::SeqCst;

use zerocopy::{FromBytes, IntoBytes};

use super::apply::{KIND_COMMIT, KIND_MARK, KIND_NEXT_SEGMENT, slot_of};
use super::engine::Locked;
use super::error::{Doing, Error, Result, own_path};
use super::log::stride_of;
use super::segments::{MAX_EXTENTS, NUMBER};
use super::shared::Family;
use crate::ErrorKind;
use crate::undo::Record;
use crate::undo::key_index::Chain;
use crate::undo::record::Header;

/// How much of what was never synced can be believed.
pub(super) struct Trust {
    /// Everything written is still there: same boot, same mount, and no sync has failed.
    pub everything: bool,
    /// The log was never synced, and the machine has restarted.
    pub nothing: bool,
    pub sync_failed: bool,
    /// With `everything`, a position that the log is known to reach.
    pub reaches: u64,
}

impl Locked<'_> {
    fn extents_in_file(&self) -> Result<u32> {
        let size_bytes = self.engine.log.size_bytes().doing("reading", "log")?;
        Ok((size_bytes / self.engine.segment_bytes()).min(MAX_EXTENTS.into()) as u32)
    }

    /// Reading a mapping beyond the end of its file would be a SIGBUS.
    pub fn check_log_size(&mut self, is_lenient: bool) -> Result<()> {
        for extent in self.extents_in_file()?..self.state.extents {
            if self.row(extent)[NUMBER] != 0 && is_lenient {
                self.allocate(extent)?;
            } else if self.row(extent)[NUMBER] != 0 {
                let error =
                    Error::new(ErrorKind::Damaged, "the log is shorter than its checkpoint says");
                return Err(error.in_file(own_path("log")).at(self.engine.file_offset(extent, 0)));
            }
        }
        Ok(())
    }

    pub fn replay(&mut self, trust: &Trust) -> Result<u64> {
        // The index already has whatever was published, and writing it again would fault in a page
        // for each record. A mark may not have reached it, though, and lowers later records' entries.
        let has_mark =
            self.slots().iter().any(|slot| slot.undoing.iter().any(|undoing| undoing.mark != 0));
        let (skip_index, mut indexed_to) =
            (self.views.skip_index, if has_mark { 0 } else { trust.reaches });
        for chain in 0..self.chains().len() {
            match self.replay_mark(chain, trust) {
                Err(_) if trust.nothing => {}
                result => result?,
            }
        }
        let (mut count, mut guard) = (0, crossbeam_epoch::pin());
        while let Some((record, extent)) = self.unpublished(&guard)? {
            let (kind, xid, offset) = (record.kind(), record.xid(), record.offset());
            if kind == KIND_NEXT_SEGMENT && offset >= self.extents_in_file()? {
                if self.engine.is_inspecting || offset >= MAX_EXTENTS {
                    break;
                }
                self.allocate(offset)?;
            }
            // Only the record that ends a segment may reach that far.
            if !self.engine.fits(
                record.position(),
                if kind == KIND_NEXT_SEGMENT { 0 } else { stride_of(&record) as usize },
            ) {
                break;
            }
            if kind == KIND_MARK {
                indexed_to = 0;
            }
            self.views.skip_index = skip_index || record.position() < indexed_to;
            self.publish(&record, extent, None)?;
            match kind {
                KIND_MARK => self.replay_mark(2 * slot_of(xid) + offset as usize % 2, trust)?,
                KIND_NEXT_SEGMENT => guard.repin(),
                KIND_COMMIT => self.release(slot_of(xid)),
                _ => {}
            }
            count += 1;
        }
        self.views.skip_index = skip_index;
        self.engine.control().records_read.fetch_add(count, SeqCst);
        Ok(count)
    }

    fn replay_mark(&mut self, chain: usize, trust: &Trust) -> Result<()> {
        self.widen(chain, !trust.everything);
        self.finish_mark(chain / 2, Family::of(chain))
    }

    /// Replay may place a key elsewhere than its first insertion did, and leave that one as a twin.
    /// From here on the chain's marks must search every place where a twin could be.
    pub fn widen(&mut self, chain: usize, after_power_cut: bool) {
        let levels = self.state.levels;
        let chain = &mut self.chains()[chain];
        if chain.first != 0 {
            chain.depth = levels;
            chain.flags |= if after_power_cut { Chain::SCATTERED } else { 0 };
        }
    }

    /// Tells a torn tail from damage: a record is damaged if the log is known to have gone on.
    pub fn check_tail(&mut self, trust: &Trust) -> Result<()> {
        let (engine, end) = (self.engine, self.engine.end());
        let extent = self.extent_of(end)?;
        if trust.reaches > end
            || (!trust.everything && !trust.nothing && self.was_synced_beyond(end, extent)?)
        {
            return Err(engine.log_damage(
                crate::Error::damaged("a record fails its checksum", 0),
                extent,
                end,
            ));
        }
        Ok(())
    }

    /// Whether any whole record after `end` says that the log was synced past it.
    fn was_synced_beyond(&mut self, end: u64, mut extent: u32) -> Result<bool> {
        let (engine, extents, mut start) = (self.engine, self.extents_in_file()?, end);
        // Payloads can look like headers, so the bytes checksummed are bounded too.
        let mut budget_bytes = 64 * engine.segment_bytes();
        'segments: for _ in 0..extents {
            let words = engine.copy_out(extent, start, engine.segment_bytes())?;
            for (at, position) in (0..words.len()).zip((start..).step_by(8)) {
                let bytes = words[at..].as_bytes();
                let Ok((header, _)) = Header::ref_from_prefix(bytes) else { break };
                let is_likely =
                    header.kind != 0 && header.flags < 4 && header.distance.is_multiple_of(8);
                if !is_likely
                    || header.previous >= position
                    || header.size_bytes as usize > bytes.len()
                {
                    continue;
                }
                let Some(left) = budget_bytes.checked_sub(header.size_bytes.into()) else {
                    break 'segments;
                };
                budget_bytes = left;
                match Record::decode(bytes, position, engine.salt) {
                    Ok(_) if position.saturating_sub(header.distance.into()) > end => {
                        return Ok(true);
                    }
                    Ok(record)
                        if record.kind() == KIND_NEXT_SEGMENT && record.offset() < extents =>
                    {
                        (extent, start) = (
                            record.offset(),
                            (engine.split(position).0 + 1) * engine.segment_bytes(),
                        );
                        continue 'segments;
                    }
                    _ => {}
                }
            }
            break;
        }
        Ok(false)
    }
}
