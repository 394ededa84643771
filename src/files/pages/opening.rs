//! From a path to a paged file that is fit to read or change.

use super::aside::{self, Aside};
use super::file::{PagedFile, failed};
use super::record::{Shape, Token};
use super::stakes::{self, Survey};
use crate::ErrorKind;
use crate::files::copies::origin::Site;
use crate::files::paths::resolve::Found;
use crate::files::root::Root;
use crate::files::undo::{settle, undoer};
use crate::os::disk::{Errno, FileType};
use crate::os::error::{Error, Result};

pub(super) fn open_found(root: &Root, found: &Found, shape: Shape) -> Result<PagedFile> {
    let stat = found.existing().map_err(failed)?;
    match stat.file_type {
        FileType::Regular => {}
        FileType::Directory => return Err(failed(Errno::ISDIR)),
        _ => return Err(Error::io(Errno::INVAL, "only a regular file has pages")),
    }
    let opened = root.descriptors.open(&root.disk, (found.parent.fd, found.name()), &stat, false);
    Ok(PagedFile::new(root, opened.map_err(failed)?, shape))
}

/// Settles the path, and all that is pending on the file other than its own pages.
pub(super) fn open(site: Site<'_>, path: &[u8], shape: Shape) -> Result<PagedFile> {
    loop {
        let found = settle::settle_entry(site, path)?.ok_or_else(|| failed(Errno::NOENT))?;
        let file = open_found(site.root, &found, shape)?;
        let survey =
            site.root.store.latch(file.key).and_then(|_latch| stakes::survey(site, &file))?;
        match (survey.obstacle, orphan(&survey)) {
            (Some((owner, key)), _) if owner.is_aborted => undoer::settle(site, key)?,
            (Some((owner, _)), _) => return Err(paged_otherwise(owner.xid)),
            (None, Some(token)) => take_back(site.root, &file, &token, survey.is_set_aside)?,
            (None, None) => return Ok(file),
        }
    }
}

pub(super) fn paged_otherwise(xid: u64) -> Error {
    let cause = std::format!(
        "transaction {xid} has changed it with another page size or guard, or before it was replaced"
    );
    Error::new(ErrorKind::Conflict, cause).owned_by(xid)
}

/// The token of a guard that no record answers for.
pub(super) fn orphan(survey: &Survey) -> Option<Token> {
    survey.raised.filter(|_| !survey.is_vouched_for)
}

/// Undoes a file from what was set aside while it was away.
pub(super) fn take_back(
    root: &Root,
    file: &PagedFile,
    token: &Token,
    is_set_aside: bool,
) -> Result<()> {
    let replay = || Ok(!aside::exists(root, token)? || Aside::replay(root, file, token)?);
    if is_set_aside && root.store.exclusively(replay)? {
        return Ok(());
    }
    let cause = "it is half changed, and this store has no undo for it: it is a copy of a file that was in use, or has come from another directory";
    Err(Error::new(ErrorKind::Unrestored, cause))
}
