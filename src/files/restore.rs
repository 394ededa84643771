//! Applying one file record's inverse.
//!
//! Each inverse looks before it acts. As the operation left it: undo. As it was before: done.
//! Anything else is another program's work, which is reported and left alone. So an inverse may
//! run twice, or after a change that never happened.

use super::directories::{Directories, Directory};
use super::inverse::{Contents, Identity, Inverse, Place, Value};
use crate::ErrorKind;
use crate::store::disk::{Change, Errno, File, FileType, Io, Open, Stat};
use crate::store::engine::Engine;
use crate::store::unsynced::Unsynced;
use crate::store::{Error, Result};

/// A directory entry as it is now.
struct Entry<'a> {
    parent: std::sync::Arc<Directory>,
    name: &'a [u8],
    stat: Option<Stat>,
}

impl<'a> Entry<'a> {
    fn at(engine: &Engine, directories: &mut Directories, place: &Place<'a>) -> Result<Self> {
        let (parent, name) = directories.reach(engine, place).map_err(|errno| match errno {
            Errno::STALE | Errno::NOENT | Errno::NOTDIR => {
                foreign("its directory has been removed or replaced")
            }
            errno => failed(errno),
        })?;
        match engine.disk.stat(parent.fd, name) {
            Err(Errno::NOENT) => Ok(Self { parent, name, stat: None }),
            stat => Ok(Self { stat: Some(stat.map_err(failed)?), parent, name }),
        }
    }

    fn holds(&self, engine: &Engine, identity: &Identity) -> bool {
        let found = |stat| Identity::of(&*engine.disk, self.parent.fd, self.name, &stat);
        self.stat.is_some_and(|stat| identity.may_be(&stat) && identity.is(&found(stat)))
    }

    fn change(&self, engine: &Engine, change: Change<'_>) -> Io<()> {
        engine.disk.change(self.parent.fd, self.name, change)
    }
}

fn failed(errno: Errno) -> Error {
    Error::io(errno, "")
}

fn foreign(cause: &'static str) -> Error {
    Error::new(ErrorKind::Unrestored, cause)
}

const REPLACED: &str = "another program has replaced the file";
const REMOVED: &str = "another program has removed the file";

/// What was found done is noted as unsynced too: whoever did it may have died before its sync.
pub(super) fn restore(
    engine: &Engine,
    directories: &mut Directories,
    unsynced: &mut Unsynced,
    inverse: &Inverse<'_>,
) -> Result<()> {
    let mut entries = smallvec::SmallVec::<[Entry<'_>; 2]>::new();
    for place in inverse.places() {
        if place.is_in_hold() && matches!(directories.reach(engine, place), Err(Errno::NOENT)) {
            return check_never_made(engine, directories, inverse);
        }
        entries.push(Entry::at(engine, directories, place)?);
    }
    match (inverse, &*entries) {
        (Inverse::Value(value), [entry]) => {
            let stat = entry.stat.ok_or_else(|| foreign(REMOVED))?;
            entry.holds(engine, &value.identity).then_some(()).ok_or_else(|| foreign(REPLACED))?;
            restore_value(engine, entry, stat, value).map_err(failed)?;
            return unsynced.add(engine, entry.parent.fd, entry.name, &stat);
        }
        (Inverse::Move([first, _], identity), [from, to]) => {
            move_back(engine, from, to, identity, first.is_in_hold() || identity.is_new)?
        }
        (Inverse::Exchange([place, _], identities, _), [first, second]) => {
            exchange_back(engine, first, second, identities, place.is_in_hold())?
        }
        (Inverse::Scratch(_), [entry @ Entry { stat: Some(stat), .. }]) => {
            let change = if stat.file_type == FileType::Directory {
                Change::RemoveDirectory
            } else {
                Change::Unlink
            };
            entry.change(engine, change).map_err(failed)?;
        }
        _ => {}
    }
    entries.iter().try_for_each(|entry| unsynced.add_directory(engine, entry.parent.fd))
}

/// A power cut may keep a transaction's first records and lose its hold. It had moved nothing yet.
fn check_never_made(
    engine: &Engine,
    directories: &mut Directories,
    inverse: &Inverse<'_>,
) -> Result<()> {
    let mut holds = |place, identity| {
        Entry::at(engine, directories, place).map(|entry| entry.holds(engine, identity))
    };
    let is_as_before = match inverse {
        Inverse::Move([from, to], added) if from.is_in_hold() => !holds(to, added)?,
        Inverse::Move([place, _], old) | Inverse::Exchange([_, place], [_, old], _) => {
            holds(place, old)?
        }
        _ => false,
    };
    is_as_before
        .then_some(())
        .ok_or_else(|| foreign("another program has removed the hold from .rescind"))
}

fn move_back(
    engine: &Engine,
    from: &Entry<'_>,
    to: &Entry<'_>,
    identity: &Identity,
    was_added: bool,
) -> Result<()> {
    if from.holds(engine, identity) || (was_added && to.stat.is_none()) {
        return Ok(());
    }
    if !to.holds(engine, identity) {
        return Err(foreign(if to.stat.is_some() { REPLACED } else { REMOVED }));
    }
    if identity.is_new && identity.is_directory {
        let mut has_entries = false;
        // One that cannot be listed is found out when it is removed.
        let _ = engine
            .disk
            .list(to.parent.fd, to.name, &mut |_| std::mem::replace(&mut has_entries, true));
        if has_entries {
            return Err(foreign("the new directory holds files that are not the transaction's"));
        }
    }
    from.change(engine, Change::MoveFrom(to.parent.fd, to.name)).map_err(|errno| match errno {
        Errno::EXIST => foreign("another program has made a file under the old name")
            .in_file(from.parent.path_of(from.name)),
        errno => failed(errno),
    })
}

fn exchange_back(
    engine: &Engine,
    first: &Entry<'_>,
    second: &Entry<'_>,
    were: &[Identity; 2],
    was_added: bool,
) -> Result<()> {
    let change = match (second.holds(engine, &were[1]), first.holds(engine, &were[1])) {
        (true, _) => return Ok(()),
        (false, true) if second.holds(engine, &were[0]) => {
            Change::ExchangeWith(first.parent.fd, first.name)
        }
        // The new contents are gone, and were to go anyway.
        (false, true) if second.stat.is_none() && was_added => {
            Change::MoveFrom(first.parent.fd, first.name)
        }
        _ => return Err(foreign(if second.stat.is_some() { REPLACED } else { REMOVED })),
    };
    second.change(engine, change).map_err(failed)
}

/// The owner and mode come first, since they allowed the operation and so allow its inverse. The
/// mode comes again after whatever may clear a setuid bit, and the time comes last.
fn restore_value(engine: &Engine, entry: &Entry<'_>, mut stat: Stat, value: &Value<'_>) -> Io<()> {
    let (disk, dir, name) = (&engine.disk, entry.parent.fd, entry.name);
    if let Some((uid, gid)) = value.owner.filter(|&owner| owner != (stat.uid, stat.gid)) {
        entry.change(engine, Change::Owner(uid, gid))?;
        stat = disk.stat(dir, name)?;
    }
    if stat.mode != value.mode {
        entry.change(engine, Change::Mode(value.mode))?;
    }
    if value.contents.is_none() && value.xattr.is_none() {
        return Ok(());
    }
    if let Some(contents) = &value.contents {
        restore_contents(engine, entry, &value.identity, contents)?;
    }
    if let Some((attribute, before)) = value.xattr {
        match (disk.xattr(dir, name, Some(attribute)), before) {
            (Ok(now), Some(before)) if now == before => {}
            (Err(Errno::NODATA | Errno::OPNOTSUPP), None) => {}
            (_, Some(before)) => entry.change(engine, Change::SetXattr(attribute, before))?,
            (_, None) => entry.change(engine, Change::RemoveXattr(attribute))?,
        }
    }
    let stat = disk.stat(dir, name)?;
    if stat.mode != value.mode {
        entry.change(engine, Change::Mode(value.mode))?;
    }
    match value.contents {
        Some(Contents { modified, .. }) if modified != stat.modified => {
            entry.change(engine, Change::Modified(modified))
        }
        _ => Ok(()),
    }
}

fn restore_contents(
    engine: &Engine,
    entry: &Entry<'_>,
    identity: &Identity,
    contents: &Contents<'_>,
) -> Io<()> {
    let (disk, file) =
        (&engine.disk, File::open(&engine.disk, entry.parent.fd, entry.name, Open::Write)?);
    let stat =
        Some(disk.stat(file.fd, b"")?).filter(|stat| identity.may_be(stat)).ok_or(Errno::STALE)?;
    if stat.size_bytes != contents.size_bytes {
        disk.set_size(file.fd, contents.size_bytes)?;
    }
    if contents.hole_bytes != 0 {
        disk.punch(file.fd, contents.offset, contents.hole_bytes)?;
    }
    disk.write(file.fd, contents.offset, contents.bytes)
}
