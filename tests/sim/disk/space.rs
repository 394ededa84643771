//! How much of the disk is in use. A sector of zeros is a hole, except in the store's own files.

use std::collections::BTreeSet;

use rescind::store::disk::{Errno, FileType, Io};

use super::contents::SECTOR_BYTES;
use super::{Id, ROOT, State};

/// The store's small files grow in place up to this size.
const BLOCK_BYTES: usize = 4096;

impl State {
    /// The inodes that have a name.
    pub fn named(&self) -> BTreeSet<Id> {
        let (mut named, mut waiting) = (BTreeSet::new(), vec![ROOT]);
        while let Some(id) = waiting.pop() {
            named.insert(id);
            waiting.extend(self.machine.inodes[&id].entries.values());
        }
        named
    }

    /// The granularity at which a file takes space whatever it holds, if it does.
    fn reserved_in(&self, id: Id) -> Option<usize> {
        let home = self.machine.inodes[&ROOT].entries.get(&b".rescind"[..])?;
        let (name, _) = self.machine.inodes[home].entries.iter().find(|entry| *entry.1 == id)?;
        if name.ends_with(b".ballast") {
            Some(SECTOR_BYTES)
        } else {
            (!name.starts_with(b"hold-")).then_some(BLOCK_BYTES)
        }
    }

    /// The space that a file would take with this range filled.
    fn space_of(&mut self, id: Id, filled: std::ops::Range<usize>) -> usize {
        // As on most file systems, a short link's text lies in its inode.
        if self.machine.inode(id).file_type == FileType::Symlink {
            return 0;
        }
        let (reserved, bytes) = (self.reserved_in(id), self.machine.inode(id).contents.bytes());
        if let Some(unit) = reserved {
            return bytes.len().max(filled.end).next_multiple_of(unit);
        }
        let new = filled.start / SECTOR_BYTES..filled.end.div_ceil(SECTOR_BYTES);
        let has_data = |(at, sector): &(usize, &[u8])| {
            !new.contains(at) && sector.iter().any(|&byte| byte != 0)
        };
        SECTOR_BYTES * (new.len() + bytes.chunks(SECTOR_BYTES).enumerate().filter(has_data).count())
    }

    pub fn used_bytes(&mut self) -> usize {
        self.named().into_iter().map(|id| self.space_of(id, 0..0)).sum()
    }

    pub(super) fn check_space(&mut self, id: Id, offset: u64, size_bytes: usize) -> Io<()> {
        let Some(capacity_bytes) = self.plan.capacity_bytes.filter(|_| size_bytes != 0) else {
            return Ok(());
        };
        let more = self.space_of(id, offset as usize..offset as usize + size_bytes)
            - self.space_of(id, 0..0);
        if more == 0 || self.used_bytes() + more <= capacity_bytes {
            return Ok(());
        }
        self.refusals += 1;
        Err(Errno::NOSPC)
    }
}
