//! Reading a paged file, with no lock and no wait for the drain.
//!
//! The file is read first, and then the page's owner is looked up. An aborted owner's image comes
//! from the log. If any key was freed meanwhile, the read starts again.

use std::vec::Vec;

use super::file::PagedFile;
use super::record::{Paged, Part};
use super::stakes;
use crate::files::copies::origin::Site;
use crate::files::undo::undoer;
use crate::os::error::Result;
use crate::os::locked;
use crate::store::face::Owner;

/// Whose changes a read shows, beside those that have committed. It never shows aborted ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum View {
    /// No one's.
    Committed,
    /// Those of the transaction with this xid, which is this store's own or prepared.
    Of(u64),
    /// Everyone's. Another process's may be missing until it commits or prepares.
    Latest,
}

impl View {
    pub(super) fn shows(self, xid: u64) -> bool {
        self == Self::Latest || self == Self::Of(xid)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Reading<'r> {
    pub site: Site<'r>,
    pub file: &'r PagedFile,
    pub view: View,
}

impl Reading<'_> {
    fn is_undone(&self, owner: Owner) -> bool {
        owner.is_aborted || !self.view.shows(owner.xid)
    }

    /// The record, unless the file does not show its token: then it has no change to take back.
    fn undo<'b>(
        &self,
        held: (Owner, u64),
        is_oldest: bool,
        buffer: &'b mut Vec<u64>,
    ) -> Result<Option<Paged<'b>>> {
        let Some(paged) = stakes::pending(self.site, held, is_oldest, buffer)? else {
            return Ok(None);
        };
        Ok(self.file.answers_to(self.site.root, &paged.token)?.then_some(paged))
    }

    /// The size to go back to, if there is one, and otherwise the transaction that is changing it.
    fn size_owner(&self) -> Result<(Option<u64>, Option<u64>)> {
        Ok(match self.site.owner(self.file.size_key(), None)? {
            Some(held) if self.is_undone(held.0) => (
                self.undo(held, false, &mut Vec::new())?.and_then(|paged| paged.part.base_bytes()),
                None,
            ),
            held => (None, held.map(|(owner, _)| owner.xid)),
        })
    }

    fn held_size(&self, xid: Option<u64>) -> u64 {
        xid.and_then(|xid| self.site.root.held.find(xid, self.file.key))
            .map_or(0, |held| locked(&held).size_bytes)
    }

    pub fn size_bytes(&self) -> Result<u64> {
        let (size_bytes, (base_bytes, grower)) = (self.file.size_bytes()?, self.size_owner()?);
        Ok(base_bytes.unwrap_or_else(|| size_bytes.max(self.held_size(grower))))
    }

    /// Reads within one page.
    pub fn read(&self, offset: u64, into: &mut [u8]) -> Result<usize> {
        let (root, page_bytes) = (self.site.root, self.file.shape.page_bytes);
        let (number, within) = (offset / page_bytes, (offset % page_bytes) as usize);
        let in_file = self.file.read(root, offset, into)?;
        let mut count = in_file;
        let (owner, (base_bytes, grower)) =
            (self.site.owner(self.file.page_key(number), None)?, self.size_owner()?);
        let mut take_from = |page: &[u8]| {
            let page = page.get(within..).unwrap_or_default();
            count = page.len().min(into.len());
            into[..count].copy_from_slice(&page[..count]);
        };
        match owner {
            Some(held @ (owner, key)) if self.is_undone(owner) => {
                if let Some(Paged { part: Part::Image(image), .. }) =
                    self.undo(held, true, &mut Vec::new())?
                {
                    take_from(&image.contents());
                    // Where that takes no sync and no wait, the page is put right for good.
                    if owner.is_aborted && !root.is_power && image.base_bytes.is_none() {
                        let _ = undoer::settle_if_idle(self.site, owner.xid, key);
                    }
                }
            }
            _ => {
                let writer = owner.map(|(owner, _)| owner.xid).or(grower);
                if let Some(held) =
                    writer.and_then(|xid| self.site.root.held.find(xid, self.file.key))
                    && let Some(page) = locked(&held).pages.get(&number)
                {
                    take_from(page);
                }
            }
        }
        let size_bytes = base_bytes
            .unwrap_or_else(|| self.held_size(grower).max(offset + count.max(in_file) as u64));
        let length = size_bytes.saturating_sub(offset).min(into.len() as u64) as usize;
        into[count.min(length)..length].fill(0);
        Ok(length)
    }
}
