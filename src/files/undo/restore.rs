//! Applying one file record's inverse.
//!
//! Each inverse looks before it acts. As the operation left it: undo. As it was before: done.
//! Anything else is another program's work, which is reported and left alone. So an inverse may
//! run twice, or after a change that never happened.

use std::os::unix::ffi::OsStrExt;
use std::vec::Vec;

use crate::ErrorKind;
use crate::files::evidence::{self, Stamp};
use crate::files::inventory::UNDONE;
use crate::files::kept::{Keeper, to_path};
use crate::files::paths::directories::{Directories, Directory};
use crate::files::records::inverse::{Contents, Identity, Inverse, Place, Value};
use crate::files::root::Root;
use crate::files::unsynced::Unsynced;
use crate::os::disk::{Change, Errno, FileType, Io, Open, Stat, if_there};
use crate::os::error::{Error, Result};
use crate::os::file::File;

/// A directory entry as it is now.
pub(super) struct Entry<'a> {
    pub parent: std::sync::Arc<Directory>,
    pub name: &'a [u8],
    /// As the record has it.
    pub path: &'a [u8],
    is_held: bool,
    stat: Option<Stat>,
}

impl<'a> Entry<'a> {
    fn at(root: &Root, directories: &mut Directories, place: &Place<'a>) -> Result<Self> {
        let (parent, name) = directories.reach(root, place).map_err(|errno| match errno {
            Errno::STALE | Errno::NOENT | Errno::NOTDIR => {
                foreign("its directory has been removed or replaced")
            }
            errno => failed(errno),
        })?;
        let stat = if_there(root.disk.stat(parent.fd, name)).map_err(failed)?;
        Ok(Self { parent, name, path: place.path, is_held: place.is_in_hold(), stat })
    }

    /// The entry at a place and its stat, if that is this file and `is_wanted`.
    pub fn holding(
        root: &Root,
        directories: &mut Directories,
        (place, identity): (&Place<'a>, &Identity),
        is_wanted: impl FnOnce(&Stat) -> bool,
    ) -> Result<Option<(Self, Stat)>> {
        let entry = match Self::at(root, directories, place) {
            // The inverse will say so, if it matters.
            Err(error) if error.kind() == ErrorKind::Unrestored => return Ok(None),
            entry => entry?,
        };
        let stat = entry.stat.filter(|stat| is_wanted(stat) && entry.holds(root, identity));
        Ok(stat.map(|stat| (entry, stat)))
    }

    fn holds(&self, root: &Root, identity: &Identity) -> bool {
        let found = |stat| Identity::of(&*root.disk, self.parent.fd, self.name, &stat);
        self.stat.is_some_and(|stat| identity.may_be(&stat) && identity.is(&found(stat)))
    }

    /// For an entry that does not hold the file that it should.
    fn disturbed(&self) -> Error {
        foreign(if self.stat.is_some() { REPLACED } else { REMOVED })
    }

    /// The same, if the entry is in the hold.
    fn lost_original(&self) -> Option<Error> {
        self.is_held.then(|| missing(self.path))
    }

    /// Up to so many of the names in a directory, each after a slash.
    fn contents(&self, root: &Root, most: usize) -> Io<Vec<Vec<u8>>> {
        let mut names = Vec::new();
        let listed = root.disk.list(self.parent.fd, self.name, &mut |name| {
            names.push([b"/", name].concat());
            names.len() < most
        });
        match listed {
            // What this user may not list is found out when it is removed.
            Ok(()) | Err(Errno::ACCESS | Errno::NOTDIR | Errno::LOOP) => Ok(names),
            Err(errno) => Err(errno),
        }
    }

    fn change(&self, root: &Root, change: Change<'_>) -> Io<()> {
        root.disk.change(self.parent.fd, self.name, change)
    }
}

fn failed(errno: Errno) -> Error {
    Error::io(errno, "")
}

fn foreign(cause: &'static str) -> Error {
    Error::new(ErrorKind::Unrestored, cause)
}

fn missing(held: &[u8]) -> Error {
    let held = std::ffi::OsStr::from_bytes(held);
    let cause =
        std::format!("its original is missing from {held:?}; put that back, or abandon the undo");
    Error::new(ErrorKind::Unrestored, cause)
}

const REPLACED: &str = "another program has replaced the file";
const REMOVED: &str = "another program has removed the file";

/// What was found done is noted as unsynced too: whoever did it may have died before its sync.
pub(crate) fn restore(
    root: &Root,
    directories: &mut Directories,
    unsynced: &mut Unsynced,
    inverse: &Inverse<'_>,
    xid: u64,
) -> Result<()> {
    if matches!(inverse, Inverse::Lock(..)) {
        return Ok(());
    }
    let mut entries = smallvec::SmallVec::<[Entry<'_>; 2]>::new();
    for place in inverse.places() {
        if place.is_in_hold()
            && matches!(directories.reach(root, place), Err(Errno::NOENT | Errno::STALE))
        {
            return check_never_made(root, directories, inverse);
        }
        entries.push(Entry::at(root, directories, place)?);
    }
    let is_staged = inverse.placed().is_some_and(|placed| placed.is_staged);
    if let (true, [_, tree @ Entry { stat: Some(stat), .. }]) = (is_staged, &*entries)
        && stat.mode & 0o200 == 0
        && tree.holds(root, &inverse.identities()[0])
    {
        // Moving a directory needs the right to write to it.
        let _ = tree.change(root, Change::Mode(stat.mode | 0o200));
    }
    match (inverse, &*entries) {
        (Inverse::Value(value), [entry]) => {
            let stat = entry.stat.ok_or_else(|| foreign(REMOVED))?;
            entry.holds(root, &value.identity).then_some(()).ok_or_else(|| foreign(REPLACED))?;
            restore_value(root, entry, stat, value, xid).map_err(failed)?;
            return unsynced.add(root, &entry.parent, entry.name, &stat);
        }
        (Inverse::Move([first, _], identity), [from, to]) => {
            move_back(root, from, to, identity, first.is_in_hold() || identity.is_new)?
        }
        (Inverse::Exchange([place, _], identities, _), [first, second]) => {
            exchange_back(root, first, second, identities, place.is_in_hold())?
        }
        (Inverse::Scratch(_), [entry @ Entry { stat: Some(stat), .. }]) => {
            match stat.file_type {
                FileType::Directory => entry.change(root, Change::RemoveDirectory),
                FileType::Symlink => entry.change(root, Change::Unlink),
                _ => Ok(()),
            }
            .map_err(failed)?;
        }
        _ => {}
    }
    if let (true, [held, _]) = (is_staged, &*entries) {
        let undone = [held.name, UNDONE].concat();
        let renamed = Change::MoveFrom(held.parent.fd, held.name);
        if_there(root.disk.change(held.parent.fd, &undone, renamed)).map_err(failed)?;
    }
    entries.iter().try_for_each(|entry| unsynced.add_directory(root, &entry.parent))
}

/// Another program's work that an inverse could succeed without, or would destroy.
pub(super) struct Obstacle<'a> {
    pub entry: Entry<'a>,
    /// The directory is the transaction's own, and only what it holds is not.
    pub is_within: bool,
}

impl<'a> Obstacle<'a> {
    pub fn of(root: &Root, directories: &mut Directories, inverse: &Inverse<'a>) -> Option<Self> {
        let mut entries =
            inverse.places().iter().map(|place| Entry::at(root, directories, place).ok());
        let (first, second) = (entries.next()??, entries.next().flatten());
        let is_full =
            |entry: &Entry<'_>| entry.contents(root, 1).is_ok_and(|names| !names.is_empty());
        let (entry, is_within) = match (inverse, second) {
            (Inverse::Scratch(_), _) if is_full(&first) => (first, true),
            (Inverse::Move(_, moved), Some(to)) => match to.holds(root, moved) {
                _ if first.holds(root, moved) => return None,
                true if moved.is_new && !moved.is_staged && is_full(&to) => (to, true),
                true => (first, false),
                false if first.is_held || moved.is_new => (to, false),
                false => return None,
            },
            (Inverse::Exchange(_, [placed, displaced], _), Some(second))
                if first.is_held && first.holds(root, displaced) && !second.holds(root, placed) =>
            {
                (second, false)
            }
            _ => return None,
        };
        (entry.stat.is_some() && !entry.is_held).then_some(Self { entry, is_within })
    }

    pub fn set_aside(
        &self,
        root: &Root,
        keeper: &mut Keeper<'_>,
        unsynced: &mut Unsynced,
    ) -> Result<()> {
        let Entry { parent, name, path, .. } = &self.entry;
        let items = if self.is_within {
            self.entry.contents(root, usize::MAX).map_err(failed)?
        } else {
            Vec::new()
        };
        let items = if items.is_empty() { std::vec![Vec::new()] } else { items };
        unsynced.add_directory(root, &*keeper.keep((parent.fd, name), path, &items)?)
    }
}

/// A power cut may keep a transaction's first records and lose its hold. It had moved nothing yet.
fn check_never_made(
    root: &Root,
    directories: &mut Directories,
    inverse: &Inverse<'_>,
) -> Result<()> {
    let mut holds = |place, identity| {
        Entry::at(root, directories, place).map(|entry| entry.holds(root, identity))
    };
    let is_as_before = match inverse {
        Inverse::Move([from, to], added) if from.is_in_hold() => !holds(to, added)?,
        Inverse::Move([place, _], old) | Inverse::Exchange([_, place], [_, old], _) => {
            holds(place, old)?
        }
        _ => false,
    };
    let held = inverse.places().iter().find(|place| place.is_in_hold());
    is_as_before.then_some(()).ok_or_else(|| missing(held.map_or(b"", |place| place.path)))
}

fn move_back(
    root: &Root,
    from: &Entry<'_>,
    to: &Entry<'_>,
    identity: &Identity,
    was_added: bool,
) -> Result<()> {
    if from.holds(root, identity) || (was_added && to.stat.is_none()) {
        return Ok(());
    }
    if !to.holds(root, identity) {
        return Err(to.lost_original().unwrap_or_else(|| to.disturbed()));
    }
    if identity.is_new && identity.is_directory && !identity.is_staged {
        const NAMED: usize = 3;
        let theirs = to.contents(root, NAMED + 1).map_err(failed)?;
        let named = theirs.iter().take(NAMED).map(|name| to_path(&[to.path, name].concat()));
        let named: Vec<_> = named.map(|path| std::format!("{path:?}")).collect();
        if !named.is_empty() {
            let more = if theirs.len() > NAMED { " and more" } else { "" };
            let cause = "the new directory holds files that are not the transaction's";
            let cause = std::format!("{cause}: {}{more}", named.join(", "));
            return Err(Error::new(ErrorKind::Unrestored, cause));
        }
    }
    from.change(root, Change::MoveFrom(to.parent.fd, to.name)).map_err(|errno| match errno {
        Errno::EXIST => {
            foreign("another program has made a file under the old name").in_file(from.path)
        }
        errno => failed(errno),
    })
}

fn exchange_back(
    root: &Root,
    first: &Entry<'_>,
    second: &Entry<'_>,
    were: &[Identity; 2],
    was_added: bool,
) -> Result<()> {
    let change = match (second.holds(root, &were[1]), first.holds(root, &were[1])) {
        (true, _) => return Ok(()),
        (false, true) if second.holds(root, &were[0]) => {
            Change::ExchangeWith(first.parent.fd, first.name)
        }
        // The new contents are gone, and were to go anyway.
        (false, true) if second.stat.is_none() && was_added => {
            Change::MoveFrom(first.parent.fd, first.name)
        }
        (false, true) => return Err(second.disturbed()),
        // The exchange was never made, and then someone changed the file.
        (false, false) if first.holds(root, &were[0]) => return Err(second.disturbed()),
        (false, false) => return Err(first.lost_original().unwrap_or_else(|| first.disturbed())),
    };
    second.change(root, change).map_err(failed)
}

/// The owner and mode come first, since they allowed the operation and so allow its inverse. The
/// mode comes again after whatever may clear a setuid bit.
fn restore_value(
    root: &Root,
    entry: &Entry<'_>,
    mut stat: Stat,
    value: &Value<'_>,
    xid: u64,
) -> Io<()> {
    let (disk, dir, name) = (&root.disk, entry.parent.fd, entry.name);
    if let Some((uid, gid)) = value.owner.filter(|&owner| owner != (stat.uid, stat.gid)) {
        entry.change(root, Change::Owner(uid, gid))?;
        stat = disk.stat(dir, name)?;
    }
    if stat.mode != value.mode {
        entry.change(root, Change::Mode(value.mode))?;
    }
    if value.contents.is_none() && value.xattr.is_none() {
        return Ok(());
    }
    if let Some(contents) = &value.contents {
        let set_time = |is_restored| match is_restored {
            true => entry.change(root, Change::Modified(contents.modified)),
            false => Stamp::of(root, xid).put((dir, name), &stat).map(drop),
        };
        let write = || restore_contents(root, entry, &stat, contents);
        evidence::writing(root, &stat, write, set_time)?;
    }
    if let Some((attribute, before)) = value.xattr {
        match (disk.xattr(dir, name, Some(attribute)), before) {
            (Ok(now), Some(before)) if now == before => {}
            (Err(Errno::NODATA | Errno::OPNOTSUPP), None) => {}
            (_, Some(before)) => entry.change(root, Change::SetXattr(attribute, before))?,
            (_, None) => entry.change(root, Change::RemoveXattr(attribute))?,
        }
    }
    let may_have_changed = value.xattr.is_some() || value.mode & 0o6000 != 0;
    if may_have_changed && disk.stat(dir, name)?.mode != value.mode {
        entry.change(root, Change::Mode(value.mode))?;
    }
    Ok(())
}

fn restore_contents(
    root: &Root,
    entry: &Entry<'_>,
    seen: &Stat,
    contents: &Contents<'_>,
) -> Io<()> {
    let Contents { size_bytes, offset, hole_bytes, bytes, .. } = *contents;
    // Closing the file would drop the process's locks on it.
    if (seen.size_bytes, hole_bytes, bytes.len()) == (size_bytes, 0, 0) {
        return Ok(());
    }
    // On a full disk, putting bytes back also reads them.
    let how = if bytes.is_empty() { Open::Write } else { Open::ReadWrite };
    let file = File::open(&root.disk, entry.parent.fd, entry.name, how)?;
    let stat = root.disk.stat(file.fd, b"")?;
    if (stat.inode, stat.born) != (seen.inode, seen.born) {
        return Err(Errno::STALE);
    }
    if stat.size_bytes != size_bytes {
        file.set_size(size_bytes)?;
    }
    if hole_bytes != 0 {
        file.punch(offset, hole_bytes)?;
    }
    file.write_back(offset, bytes)
}
