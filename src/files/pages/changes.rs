//! One transaction's changes to one paged file, and the order in which they reach the disk:
//! the records, then the guard, then the pages.

use std::sync::Arc;
use std::vec::Vec;

use super::file::PagedFile;
use super::held::Held;
use super::record::{Paged, Part, Token};
use crate::files::paths::keys;
use crate::files::records::inverse::{Inverse, Place};
use crate::files::root::Root;
use crate::os::error::Result;
use crate::os::{locked, memory};
use crate::store::face::Writer;
use crate::undo::NewRecord;

const MOST_HELD_BYTES: u64 = 4 << 20;
/// What the bookkeeping of a held page takes.
const HELD_PAGE_COST_BYTES: u64 = 64;

/// What a transaction knows once it has the size's key.
#[derive(Clone, Copy)]
pub(super) struct Size {
    /// The position of its newest record of the size, and the two sizes in that.
    pub position: u64,
    pub before_bytes: u64,
    pub base_bytes: u64,
    pub now_bytes: u64,
}

pub(super) struct Changes {
    pub file: PagedFile,
    /// As the handle has it.
    pub given: Arc<[u8]>,
    /// From the root, with no links in it.
    pub path: Vec<u8>,
    pub parent_inode: u64,
    pub token: Token,
    /// The share is logged, and no file operation or rollback has come since.
    pub is_shared: bool,
    /// Where the share's record ends. Older records tell nothing of the file as it is now.
    pub shared_at: u64,
    pub size: Option<Size>,
    /// `None` if nothing is ever synced, and so nothing need wait.
    pub held: Option<Arc<Held>>,
    /// The end of the newest record, if that may not be durable.
    pub unflushed: Option<u64>,
    pub is_raised: bool,
    pub is_unsynced: bool,
}

/// Appends a record, unless the writer's watch is broken. Gives its end.
pub(super) fn append(writer: &mut Writer, paged: Paged<'_>) -> Result<Option<u64>> {
    let (keys, (kind, payload)) =
        (keys::paged(&paged, writer.xid()), Inverse::Paged(paged).encode());
    let record = NewRecord { kind, flags: 0, offset: 0, keys: &keys, payload: &payload };
    let stake = [keys::any_share(paged.file_key)];
    let announced = if matches!(paged.part, Part::Duty | Part::Share) { &stake[..] } else { &[] };
    Ok(writer.append_watched(record, Some(announced), |_| false)?.map(|appended| appended.end))
}

impl Changes {
    pub fn record<'a>(&'a self, part: Part<'a>) -> Paged<'a> {
        Paged {
            place: Place { parent_inode: self.parent_inode, path: &self.path },
            identity: self.file.descriptor.identity,
            file_key: self.file.key,
            shape: self.file.shape,
            token: self.token,
            part,
        }
    }

    /// `None` if the writer's watch is broken.
    pub fn log(&mut self, writer: &mut Writer, part: Part<'_>) -> Result<Option<u64>> {
        let end = append(writer, self.record(part))?;
        self.unflushed = end.or(self.unflushed);
        Ok(end)
    }

    /// A page as the transaction has left it. Short only at the end of the file.
    pub fn read_page(&self, root: &Root, number: u64, into: &mut [u8]) -> Result<usize> {
        let (offset, waiting) =
            (number * self.file.shape.page_bytes, self.held.as_ref().map(|held| locked(held)));
        let count = match waiting.as_ref().and_then(|waiting| waiting.pages.get(&number)) {
            Some(page) => (into[..page.len()].copy_from_slice(page), page.len()).1,
            None => self.file.read(root, offset, into)?,
        };
        let Some(size) = self.size else { return Ok(count) };
        into[count..].fill(0);
        Ok(size.now_bytes.saturating_sub(offset).min(into.len() as u64) as usize)
    }

    /// Makes it safe to change the file.
    pub fn open_the_way(&mut self, root: &Root) -> Result<()> {
        self.unflushed.map_or(Ok(()), |end| root.store.flush(end))?;
        self.unflushed = None;
        if !self.is_raised {
            // One that is up already may not be durable: whoever raised it may have died.
            self.file.raise(root, &self.token).and_then(|()| self.file.sync(root))?;
            self.is_raised = true;
        }
        self.is_unsynced = true;
        Ok(())
    }

    /// Writes or holds bytes whose records have been logged.
    pub fn put(&mut self, root: &Root, offset: u64, bytes: &[u8]) -> Result<()> {
        let (page_bytes, end) = (self.file.shape.page_bytes, offset + bytes.len() as u64);
        let must_wait =
            |held: &&Arc<Held>| self.unflushed.is_some() || !locked(held).pages.is_empty();
        let Some(held) = self.held.as_ref().filter(must_wait).cloned() else {
            self.open_the_way(root)?;
            self.file.write(root, &self.token, offset, bytes)?;
            self.size.iter_mut().for_each(|size| size.now_bytes = size.now_bytes.max(end));
            return Ok(());
        };
        for number in offset / page_bytes..end.div_ceil(page_bytes) {
            let (first, mut page) = (number * page_bytes, memory::filled(0, page_bytes as usize)?);
            let (from, to) = (offset.max(first), end.min(first + page_bytes));
            let old =
                if to - from < page_bytes { self.read_page(root, number, &mut page)? } else { 0 };
            page.truncate(old.max((to - first) as usize));
            page[(from - first) as usize..(to - first) as usize]
                .copy_from_slice(&bytes[(from - offset) as usize..(to - offset) as usize]);
            let mut waiting = locked(&held);
            waiting.pages.insert(number, page);
            if let Some(size) = &mut self.size {
                size.now_bytes = size.now_bytes.max(to);
                waiting.size_bytes = size.now_bytes;
            }
            if waiting.pages.len() as u64 * (page_bytes + HELD_PAGE_COST_BYTES) >= MOST_HELD_BYTES {
                drop(waiting);
                self.release(root)?;
                root.disk.start_writeback(self.file.descriptor.fd());
            }
        }
        Ok(())
    }

    /// Writes what is held. After a failure it is all still held.
    pub fn release(&mut self, root: &Root) -> Result<()> {
        let Some(held) = self.held.clone().filter(|held| !locked(held).pages.is_empty()) else {
            return Ok(());
        };
        self.open_the_way(root)?;
        let mut waiting = locked(&held);
        for (number, page) in &waiting.pages {
            self.file.write(root, &self.token, number * self.file.shape.page_bytes, page)?;
        }
        root.held.count_release();
        *waiting = Default::default();
        Ok(())
    }

    pub fn make_durable(&mut self, root: &Root) -> Result<()> {
        self.release(root).map_err(|error| error.in_file(&self.path))?;
        if std::mem::take(&mut self.is_unsynced) { self.file.sync(root) } else { Ok(()) }
    }
}
