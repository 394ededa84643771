//! Making a path right without changing it, and giving up on undo that cannot succeed.

use std::path::PathBuf;
use std::vec::Vec;

use super::undoer::{self, Policy};
use crate::ErrorKind;
use crate::files::copies::origin::Site;
use crate::files::kept::Keeper;
use crate::files::paths::directories::Directories;
use crate::files::paths::keys;
use crate::files::paths::resolve::{Found, Purpose, Stop, plain, resolve};
use crate::os::disk::{Errno, FileType};
use crate::os::error::{Error, Result};

/// Settles the names and the file along a path, and gives what it leads to.
pub(crate) fn settle_entry(site: Site<'_>, path: &[u8]) -> Result<Option<Found>> {
    let (root, mut directories, mut follow) = (site.root, Directories::default(), false);
    let mut guard = |key| match site.owner(key, None)? {
        Some((owner, _)) if owner.is_aborted => Err(Stop::Settle(key)),
        _ => Ok(()),
    };
    let mut retries = 0..4;
    loop {
        let seen = root.store.releases();
        match resolve(root, &mut directories, (path, follow), Purpose::Look, &mut guard) {
            Err(Stop::Settle(key)) => undoer::settle(site, key)?,
            Ok(found) if found.stat.is_some_and(|stat| stat.file_type == FileType::Symlink) => {
                follow = true
            }
            Ok(found) => return Ok(Some(found)),
            // A drain may have been restoring a directory's mode as the path went through it.
            Err(_) if root.store.releases() != seen && retries.next().is_some() => {}
            // Where a link leads beyond the root, there is nothing more to settle.
            Err(Stop::Failed(error))
                if !error.is(Errno::NOENT)
                    && !error.is(Errno::NOTDIR)
                    && (!follow || error.kind() != ErrorKind::OutsideRoot) =>
            {
                return Err(error);
            }
            Err(_) => return Ok(None),
        }
    }
}

/// Settles all beneath a directory other than the root, or all the pages of a file.
pub(crate) fn settle_beneath(site: Site<'_>, found: &Found) -> Result<()> {
    let (store, key) = (&site.root.store, found.stat.map(|stat| keys::inode(site.root, &stat)));
    let Some(key) = key.filter(|&key| store.may_be_announced(keys::any_share(key))) else {
        return Ok(());
    };
    let mut stakes = store.unfinished()?.into_iter().flat_map(|xid| keys::stakes(key, xid));
    stakes.try_for_each(|stake| undoer::settle(site, stake))
}

/// Returns the paths, from the root, of what it kept.
pub(crate) fn abandon(site: Site<'_>, given: &[u8]) -> Result<Vec<PathBuf>> {
    let (top, mut records, mut kept) = (plain(site.root, given)?, 0, Vec::new());
    for xid in site.root.store.aborted()? {
        let mut policy =
            Policy::Abandon { top: &top, keeper: Keeper::new(site.root, xid), records: 0 };
        // First without giving up, since space may come back only at the end of a pass.
        undoer::try_pass(site, xid, &mut Policy::Report)?;
        undoer::try_pass(site, xid, &mut policy)?;
        if let Policy::Abandon { keeper, records: given_up, .. } = policy {
            records += given_up;
            kept.extend(keeper.noted);
        }
    }
    if records == 0 {
        return Err(Error::new(ErrorKind::NotFound, "no undo is failing there").in_file(given));
    }
    Ok(kept)
}
