//! Taking a paged file's keys, and logging what a write or a new size would destroy.
//! 1. A page is logged once between two savepoints or file operations, and not at all if a record of the
//!    size since the last of them would cut it off.
//! 2. Whoever logs a page that the file does not wholly have takes the size first.
//! 3. Beyond where an owner of the size found the file, every page is that owner's.

use std::sync::Arc;
use std::vec::Vec;

use smallvec::smallvec;

use super::changes::{Changes, Size};
use super::file::{PagedFile, check_guarded_size, failed};
use super::opening::{open_found, orphan, paged_otherwise, take_back};
use super::record::{Image, Part, Shape, Token};
use super::stakes;
use crate::files::operations::round::Work;
use crate::files::paths::keys;
use crate::files::paths::resolve::{Found, Stop};
use crate::files::records::inverse::{Contents, Inverse, Value};
use crate::files::records::payload;
use crate::files::undo::undoer;
use crate::os::disk::Stat;
use crate::os::error::Result;
use crate::os::{memory, patience};
use crate::store::face::{Blocked, Family, Owner};
use crate::undo::NewRecord;

/// How many of the following pages are settled with one that costs two syncs.
const NEIGHBOURS: u64 = 255;

fn new_token(work: &Work<'_>) -> Result<Token> {
    // A copy of the root has the same salt and the same xids.
    let random = work.site.root.disk.random().map_err(failed)?;
    Ok(zerocopy::transmute!([random, work.writer.xid() ^ work.site.root.store.salt()]))
}

/// If the transaction has just made or written the file, its undo will look for the time that it
/// left, and writing pages changes that. So this logs it. False if the plan is out of date.
fn keep_time(work: &mut Work<'_>, found: &Found, file: &PagedFile) -> Result<bool> {
    let (root, xid, mut buffer) = (work.site.root, work.writer.xid(), Vec::new());
    let Some(stat) = found.stat else { return Ok(true) };
    if root.store.owner(file.key, Some(xid))?.is_none() {
        return Ok(true);
    }
    let shared = work.writer.newest(keys::share(file.key, xid), Family::Files)?;
    let newest = root.store.reader(xid).on_key(file.key, Family::Files, false, &mut buffer)?;
    let may_set_time =
        stat.uid == root.disk.user() || root.disk.privileges().map_err(failed)?.over_all_files;
    let Some(newest) = newest.filter(|newest| newest.position() > shared && may_set_time) else {
        return Ok(true);
    };
    if let Inverse::Lock(..) = payload::decode(&newest)? {
        return Ok(true);
    }
    let Stat { mode, size_bytes, modified, .. } = stat;
    let contents = Some(Contents { size_bytes, modified, offset: 0, hole_bytes: 0, bytes: &[] });
    let (place, identity) = (found.place(), file.descriptor.identity);
    let value = Value { place, identity, mode, owner: None, xattr: None, contents };
    let (kind, payload) = Inverse::Value(value).encode();
    let record = NewRecord { kind, flags: 0, offset: 0, keys: &[file.key], payload: &payload };
    Ok(work.writer.append_watched(record, Some(&[]), |_| false)?.is_some())
}

/// Takes a share in the file at a path.
pub(super) fn share(work: &mut Work<'_>, given: &Arc<[u8]>, shape: Shape) -> Result<Changes> {
    work.sync_names()?;
    work.attempt(
        |_| None,
        |work| {
            let (site, root, xid) = (work.site, work.site.root, work.writer.xid());
            let found = work.resolve(given)?;
            let file = open_found(root, &found, shape)?;
            file.descriptor.refusal.map_or(Ok(()), Err)?;
            // An overlay gives a file a new identity when it is opened to write.
            if !found.stat.is_some_and(|stat| file.descriptor.identity.may_be(&stat))
                || !work.share_ancestors(&found)?
                || !keep_time(work, &found, &file)?
            {
                return Ok(None);
            }
            let latch = root.store.latch(file.key)?;
            let survey = stakes::survey(site, &file)?;
            match (survey.obstacle, orphan(&survey)) {
                (Some((owner, key)), _) if owner.is_aborted => return Err(Stop::Settle(key)),
                (Some((owner, _)), _) if owner.xid == xid => {
                    return Err(paged_otherwise(xid).into());
                }
                (Some((owner, _)), _) => {
                    let owners = smallvec![owner.xid];
                    return Err(Stop::Wait(Blocked {
                        key: file.key,
                        family: Family::Files,
                        owners,
                    }));
                }
                (None, Some(token)) => {
                    drop(latch);
                    return Ok(take_back(root, &file, &token, survey.is_set_aside).map(|()| None)?);
                }
                (None, None) => {}
            }
            let token = match (shape.guard, survey.raised.or(survey.promised)) {
                (None, _) => file.times(root)?,
                (Some(_), token) => token.map_or_else(|| new_token(work), Ok)?,
            };
            let mut changes = Changes {
                held: root.is_power.then(|| root.held.add(xid, file.key)),
                file,
                given: given.clone(),
                parent_inode: found.parent.inode,
                path: found.path,
                token,
                is_shared: true,
                shared_at: 0,
                size: None,
                unflushed: None,
                is_raised: shape.guard.is_none(),
                is_unsynced: false,
            };
            for part in shape.guard.map(|_| Part::Duty).into_iter().chain([Part::Share]) {
                let Some(end) = changes.log(work.writer, part)? else { return Ok(None) };
                changes.shared_at = end;
            }
            Ok(Some(changes))
        },
    )
}

pub(super) struct Writing<'a, 'w> {
    pub work: &'a mut Work<'w>,
    pub changes: &'a mut Changes,
    pub page: &'a mut Vec<u8>,
}

impl Writing<'_, '_> {
    pub fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        let (shape, end) = (self.changes.file.shape, offset + bytes.len() as u64);
        self.recall_size()?;
        self.keep_pages(offset, end)?;
        if let Some(size) = self.changes.size.filter(|size| end > size.now_bytes) {
            shape.guard.map_or(Ok(()), |_| check_guarded_size(end))?;
            self.keep_size()?;
            self.keep_pages(size.now_bytes, size.now_bytes.next_multiple_of(shape.page_bytes))?;
        }
        // Any part of it may have been written, with no record that would undo only that.
        let put = self.changes.put(self.work.site.root, offset, bytes);
        put.inspect_err(|_| self.work.writer.doom())
    }

    pub fn resize(&mut self, size_bytes: u64) -> Result<()> {
        let (root, shape) = (self.work.site.root, self.changes.file.shape);
        shape.guard.map_or(Ok(()), |_| check_guarded_size(size_bytes))?;
        let size = self.keep_size()?;
        if size_bytes > size.now_bytes {
            self.keep_pages(size.now_bytes, size.now_bytes.next_multiple_of(shape.page_bytes))?;
        } else {
            self.keep_pages(size_bytes, size.now_bytes.min(size.before_bytes))?;
            self.changes.release(root)?;
        }
        self.changes.open_the_way(root)?;
        self.changes.file.set_size(root, &self.changes.token, size_bytes)?;
        self.changes.size = Some(Size { now_bytes: size_bytes, ..size });
        let freed_bytes = size.now_bytes.min(size.base_bytes).saturating_sub(size_bytes);
        if freed_bytes != 0 {
            self.work.session.hold.add_ballast(root, self.work.writer.xid(), freed_bytes);
        }
        Ok(())
    }

    /// A transaction may have had the size since before its last share.
    fn recall_size(&mut self) -> Result<()> {
        let (xid, key) = (self.work.writer.xid(), self.changes.file.size_key());
        let is_own = |owner: Owner| owner.xid == xid;
        if self.changes.size.is_none()
            && self.work.site.root.store.owner(key, Some(xid))?.is_some_and(is_own)
        {
            self.keep_size()?;
        }
        Ok(())
    }

    fn keep_size(&mut self) -> Result<Size> {
        let changes = &mut *self.changes;
        self.work.attempt(|_| None, |work| log_size(work, changes))
    }

    /// Logs the pages that have any of these bytes.
    fn keep_pages(&mut self, start: u64, end: u64) -> Result<()> {
        let (site, file) = (self.work.site, self.changes.file.clone());
        let page_bytes = file.shape.page_bytes;
        if self.page.len() != page_bytes as usize {
            *self.page = memory::filled(0, page_bytes as usize)?;
        }
        for number in (start / page_bytes..end.div_ceil(page_bytes)).filter(|_| start < end) {
            patience::working(1);
            let settle = |key| {
                let neighbours = (number + 1..=number + NEIGHBOURS).map(|next| file.page_key(next));
                (site.root.is_power && key == file.page_key(number))
                    .then(|| undoer::settle_with(site, key, neighbours))
            };
            self.work.attempt(settle, |work| log_page(work, self.changes, number, self.page))?;
        }
        Ok(())
    }
}

/// The size, if a rollback to any savepoint would undo its record.
fn fresh_size(work: &Work<'_>, changes: &Changes) -> Option<Size> {
    changes.size.filter(|size| work.writer.is_after_savepoint(size.position))
}

/// The size that the file had when the owner of its size first changed that.
fn base_bytes(work: &Work<'_>, changes: &Changes) -> Result<Option<u64>> {
    let Some(held) = work.site.owner(changes.file.size_key(), Some(work.writer.xid()))? else {
        return Ok(None);
    };
    Ok(stakes::pending(work.site, held, false, &mut Vec::new())?
        .and_then(|paged| paged.part.base_bytes()))
}

fn log_size(work: &mut Work<'_>, changes: &mut Changes) -> Result<Option<Size>, Stop> {
    if let Some(size) = fresh_size(work, changes) {
        return Ok(Some(size));
    }
    work.check(changes.file.size_key())?;
    let now_bytes =
        changes.size.map_or_else(|| changes.file.size_bytes(), |size| Ok(size.now_bytes))?;
    let base_bytes = base_bytes(work, changes)?.unwrap_or(now_bytes);
    let Some(end) = changes.log(work.writer, Part::Size { before_bytes: now_bytes, base_bytes })?
    else {
        return Ok(None);
    };
    changes.size = Some(Size { position: end - 1, before_bytes: now_bytes, base_bytes, now_bytes });
    Ok(changes.size)
}

fn log_page(
    work: &mut Work<'_>,
    changes: &mut Changes,
    number: u64,
    page: &mut [u8],
) -> Result<Option<()>, Stop> {
    let (key, size_key) = (changes.file.page_key(number), changes.file.size_key());
    let (start, end) = (number * page.len() as u64, (number + 1) * page.len() as u64);
    if fresh_size(work, changes).is_some_and(|size| start >= size.before_bytes) {
        return Ok(Some(()));
    }
    if work.check(key)? {
        let newest = work.writer.newest(key, Family::Files)?;
        if newest >= changes.shared_at && work.writer.is_after_savepoint(newest) {
            return Ok(Some(()));
        }
    }
    if changes.size.is_none() {
        work.writer.watch(size_key);
        if base_bytes(work, changes)?.is_some_and(|base_bytes| end > base_bytes) {
            return work.check(size_key).map(|_| None);
        }
    }
    let length = changes.read_page(work.site.root, number, page)?;
    if length < page.len() && fresh_size(work, changes).is_none() {
        return log_size(work, changes).map(|_| None);
    }
    let base_bytes =
        changes.size.map(|size| size.base_bytes).filter(|&base_bytes| end > base_bytes);
    let is_zeros = page[..length].chunks(64).all(|run| run == &[0; 64][..run.len()]);
    let bytes = if is_zeros { &[] } else { &page[..length] };
    Ok(changes
        .log(work.writer, Part::Image(Image { number, length, bytes, base_bytes }))?
        .map(drop))
}
