//! Applying the inverse of a paged file's record.
//!
//! A guarded file must show the record's token. If it does not, or has gone, nothing is written to
//! it: the undo is set aside.

use std::vec::Vec;

use super::aside::{self, Aside};
use super::file::{PagedFile, failed};
use super::record::{Paged, Part, Token};
use super::stakes;
use crate::ErrorKind;
use crate::files::copies::origin::Site;
use crate::files::evidence::{Doubt, overwritten};
use crate::files::paths::directories::Directories;
use crate::files::root::Root;
use crate::files::unsynced::Unsynced;
use crate::os::disk::{Errno, Io};
use crate::os::error::{Error, Result};

/// The record's file, if it is open, at its place, or guarded and under another name beside that.
pub(crate) fn locate(
    root: &Root,
    directories: &mut Directories,
    paged: &Paged<'_>,
) -> Io<Option<PagedFile>> {
    if let Some(descriptor) = root.descriptors.find(&paged.identity) {
        return Ok(Some(PagedFile::new(root, descriptor, paged.shape)));
    }
    let (parent, name) = match directories.reach(root, &paged.place) {
        Err(Errno::STALE | Errno::NOENT | Errno::NOTDIR) => return Ok(None),
        reached => reached?,
    };
    let is_guarded = paged.shape.guard.is_some();
    let open = |name: &[u8]| match root.disk.stat(parent.fd, name) {
        Ok(stat) if paged.identity.may_be(&stat) => {
            let opened = root.descriptors.open(&root.disk, (parent.fd, name), &stat, is_guarded)?;
            Ok(Some(opened).filter(|opened| opened.identity.is(&paged.identity)))
        }
        Ok(_) | Err(Errno::NOENT) => Ok(None),
        Err(errno) => Err(errno),
    };
    let mut found = open(name);
    if is_guarded && matches!(found, Ok(None)) {
        root.disk.list(parent.fd, b"", &mut |name| {
            found = open(name);
            matches!(found, Ok(None))
        })?;
    }
    Ok(found?.map(|descriptor| PagedFile::new(root, descriptor, paged.shape)))
}

enum Target {
    File(PagedFile),
    /// The same inode, without the token. Either the guard never went up, and then the file is as
    /// its records have it, or another program has overwritten it.
    Unguarded(PagedFile),
    Aside(Aside),
}

/// Remembers where the last record went, for one round.
#[derive(Default)]
pub(crate) struct PageUndo(Option<((u64, Token), Target)>);

impl PageUndo {
    /// There is `doubt` to weigh only once the transaction has aborted.
    pub fn restore(
        &mut self,
        site: Site<'_>,
        directories: &mut Directories,
        unsynced: &mut Unsynced,
        (paged, is_first_on_key): (&Paged<'_>, bool),
        doubt: Option<Doubt<'_>>,
    ) -> Result<()> {
        let (root, whose, token) = (site.root, (paged.file_key, paged.token), &paged.token);
        if matches!(paged.part, Part::Share) {
            return Ok(());
        }
        let mut target = match self.0.take().filter(|last| last.0 == whose) {
            Some((_, target)) => target,
            None => match (find(root, directories, unsynced, paged)?, doubt) {
                (Target::File(file), Some(doubt)) if file.is_overwritten(doubt, token)? => {
                    return Err(overwritten());
                }
                (target, _) => target,
            },
        };
        // A page's later images may be of writes that never left memory.
        let is_telling = is_first_on_key || !matches!(paged.part, Part::Image(_));
        if is_telling && matches!(&target, Target::Unguarded(file) if differs(root, file, paged)?) {
            target = set_aside(root, unsynced, paged, true)?;
        }
        match (&self.0.insert((whose, target)).1, paged.part) {
            (Target::Aside(aside), _) => {
                let kept = aside.keep(paged).and_then(|()| root.disk.stat(aside.0.fd, b""));
                let name = aside::name_for(token);
                let home = directories.home(root);
                unsynced.add(root, &home, name.as_bytes(), &kept.map_err(not_set_aside)?)
            }
            (Target::File(file) | Target::Unguarded(file), Part::Duty) => {
                if stakes::lift_if_last(site, file, token)? {
                    unsynced.add_paged(root, &file.descriptor);
                }
                Ok(())
            }
            (Target::File(file), Part::Image(image)) => {
                unsynced.add_paged(root, &file.descriptor);
                file.write(root, token, image.number * paged.shape.page_bytes, &image.contents())
            }
            // After an abort pages are settled in any order, and a size on the way could cut one off.
            (Target::File(file), Part::Size { before_bytes, base_bytes }) => {
                unsynced.add_paged(root, &file.descriptor);
                file.set_size(root, token, if doubt.is_some() { base_bytes } else { before_bytes })
            }
            _ => Ok(()),
        }
    }
}

fn find(
    root: &Root,
    directories: &mut Directories,
    unsynced: &mut Unsynced,
    paged: &Paged<'_>,
) -> Result<Target> {
    let is_guarded = paged.shape.guard.is_some();
    if is_guarded && aside::exists(root, &paged.token)? {
        return set_aside(root, unsynced, paged, false);
    }
    match locate(root, directories, paged).map_err(failed)? {
        Some(file) => match (file.answers_to(root, &paged.token)?, file.descriptor.refusal) {
            (false, _) => Ok(Target::Unguarded(file)),
            (true, Some(errno)) => Err(failed(errno)),
            (true, None) => Ok(Target::File(file)),
        },
        None if is_guarded => set_aside(root, unsynced, paged, false),
        None => Err(Error::new(
            ErrorKind::Unrestored,
            "another program has removed or replaced the file",
        )),
    }
}

/// Whether the inverse would change the file.
fn differs(root: &Root, file: &PagedFile, paged: &Paged<'_>) -> Result<bool> {
    match paged.part {
        Part::Size { base_bytes, .. } => Ok(file.size_bytes()? != base_bytes),
        Part::Image(image) if image.base_bytes.is_none() => {
            let mut bytes: Vec<u8> = std::vec![0; image.length];
            let count = file.read(root, image.number * paged.shape.page_bytes, &mut bytes)?;
            Ok(bytes[..count] != *image.contents())
        }
        _ => Ok(false),
    }
}

fn set_aside(
    root: &Root,
    unsynced: &mut Unsynced,
    paged: &Paged<'_>,
    is_partial: bool,
) -> Result<Target> {
    let aside = Aside::begin(root, paged, is_partial).map_err(not_set_aside)?;
    unsynced.add_home(root).map(|()| Target::Aside(aside))
}

fn not_set_aside(errno: Errno) -> Error {
    Error::io(errno, "setting its undo aside")
}
