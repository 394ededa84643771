//! Staging a directory or a file in the hold, for any program to fill, and publishing it in one step.
//!
//! Until it is published no record speaks of it, so it goes with the hold.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use smallvec::smallvec;

use super::names::refuse_mounts;
use super::planner::Planner;
use super::round::Work;
use super::session::Staging;
use super::staging::{ACCESS_ACL, attributes_to_keep, make_in_hold, take_after};
use super::step::{Action, Keys, Step, move_error};
use crate::ErrorKind;
use crate::files::evidence::{Stamp, fingerprint, nanoseconds};
use crate::files::inventory;
use crate::files::kept::to_path;
use crate::files::moved_in;
use crate::files::paths::keys;
use crate::files::paths::resolve::{Ending, Found, Stop, outside};
use crate::files::records::inverse::{Identity, Inverse, Likeness};
use crate::files::records::payload::{ANYONES, MOVED_IN};
use crate::files::root::Root;
use crate::os::disk::{Change, Errno, Fd, FileType, Io, Stat};
use crate::os::error::{Error, Result};

const SETGID: u32 = 0o2000;
/// Writing may clear these.
const SETID: u32 = 0o6000;

impl Planner<'_, '_, '_> {
    /// The entry that a staged directory would take the place of. A link there is not followed.
    pub fn for_directory(&mut self, path: &Path) -> Result<Found, Stop> {
        let found = self.resolve(path, false)?;
        if found.path.is_empty() {
            return Err(outside("the root itself cannot be replaced").into());
        }
        if found.is_dotted() {
            return Err(Errno::INVAL.into());
        }
        if found.parent.mount != self.root.home.1.mount {
            return Err(move_error(Errno::XDEV).into());
        }
        Ok(found)
    }

    /// Makes an empty directory beside the path, so that it inherits from there. Gives its name.
    pub fn stage_directory(&mut self, path: &Path) -> Result<std::string::String, Stop> {
        let mut found = self.for_directory(path)?;
        if found.stat.is_some() {
            self.claim(&mut found)?;
        }
        if found.is_directory() {
            self.check_mounts(&found)?;
        }
        let name = self.make_beside(found, Change::MakeDirectory(0o777));
        self.plan.step.iter_mut().for_each(|step| step.then = None);
        Ok(name)
    }

    /// Takes the file that a staged one will replace, or its name.
    pub fn lock_to_replace(&mut self, path: &Path) -> Result<(), Stop> {
        let found = self.for_new_contents(path)?;
        self.take(found)
    }

    /// The swap, or once that is made the mode that would have prevented it.
    pub fn publish(&mut self, staging: &Staging, mut identity: Identity) -> Result<(), Stop> {
        let (root, held, path) = (self.root, &staging.held, &to_path(&staging.target));
        let mut found = match staging.is_directory {
            true => self.for_directory(path)?,
            false => self.for_new_contents(path)?,
        };
        if let (Some(mode), true) =
            (staging.last_mode, found.stat.is_some_and(|now| identity.may_be(&now)))
        {
            return self.set_mode(found, mode);
        }
        let stat = root.disk.stat(held.directory.fd, held.name())?;
        let key = keys::inode(root, &stat);
        // A new inode may have the number, and so the key, of one that a power cut took.
        self.guard.check(key)?;
        self.check_sticky(&found, &stat)?;
        if found.is_directory() {
            let Some(ready) = self.ready_to_hold(found)? else { return Ok(()) };
            found = ready;
            self.session.unsearched.search_or_add(root, &found, held)?;
        }
        let old = found.stat.map(|_| self.claim(&mut found)).transpose()?;
        if old.is_some_and(|(_, key)| self.guard.round.touches(key)) {
            return Err(Stop::Round);
        }
        self.tell_apart(&found, &stat)?;
        (identity.is_new, identity.is_staged) = (true, staging.is_directory);
        let (places, mut keys): (_, Keys) =
            ([held.place(), found.place()], smallvec![found.name_key(), key]);
        keys.extend(old.map(|(_, key)| key));
        let inverse = match old.zip(found.stat) {
            Some(((old, _), stat)) => {
                Inverse::Exchange(places, [identity, old], Likeness::of(&stat, 0))
            }
            None => Inverse::Move(places, identity),
        };
        let flags = match staging.is_directory {
            true => ANYONES,
            false if stat.born < staging.born && stat.links == 1 => {
                self.session.evidence_for(key, MOVED_IN)
            }
            false => self.session.evidence_for(key, fingerprint(&stat)),
        };
        self.plan.step = Some(Step { flags, ..Step::new(keys, inverse, Action::Move) });
        self.plan.is_preliminary = staging.last_mode.is_some();
        self.plan.touched.push(found);
        if staging.is_directory {
            self.session.published.add(key);
        }
        Ok(())
    }

    /// A copy of the root knows the old directory only by its time, which an archive may repeat.
    fn tell_apart(&mut self, found: &Found, new: &Stat) -> Result<(), Stop> {
        let Some(old) =
            found.stat.filter(|old| found.is_directory() && old.modified == new.modified)
        else {
            return Ok(());
        };
        let (root, (dir, name)) = (self.root, (found.parent.fd, found.name()));
        let nudge = Change::Modified((old.modified.0, old.modified.1 ^ 1));
        let nudged = root.disk.change(dir, name, nudge).and_then(|()| root.disk.stat(dir, name));
        if !nudged.is_ok_and(|now| now.modified != old.modified) {
            return Ok(());
        }
        self.session.unsynced.add(root, &found.parent, name, &old)?;
        self.session.unsynced.sync(root)?;
        Err(Stop::Round)
    }

    /// Takes an entry of any type, or its name if it is missing.
    pub fn take_whole(&mut self, path: &Path) -> Result<(), Stop> {
        let found = self.for_directory(path)?;
        if found.is_directory() {
            self.check_mounts(&found)?;
        }
        self.take(found)
    }

    /// The entry whose contents a new file would replace.
    pub fn for_new_contents(&mut self, path: &Path) -> Result<Found, Stop> {
        let found = self.resolve(path, !path.as_os_str().as_bytes().ends_with(b"/"))?;
        match found.stat.map(|stat| stat.file_type) {
            _ if found.ending != Ending::Name || found.is_directory() => Err(Errno::ISDIR.into()),
            None | Some(FileType::Regular) => Ok(found),
            Some(_) => {
                Err(Error::io(Errno::INVAL, "only a regular file's contents can be replaced")
                    .into())
            }
        }
    }
}

/// Gives a new directory the owner and attributes of the one at `found`. Returns the mode that it has
/// now, and the one that it is to have.
fn take_after_directory(
    root: &Root,
    found: &Found,
    old: &Stat,
    (hold, name): (Fd, &[u8]),
) -> Io<(u32, u32)> {
    let new = root.disk.stat(hold, name)?;
    let change = |change| match root.disk.change(hold, name, change) {
        // Whoever may replace another's directory gets one of their own.
        Err(Errno::PERM) => Ok(()),
        changed => changed,
    };
    let inherits_group = new.mode & !old.mode & SETGID != 0;
    change(Change::Owner(u32::MAX, if inherits_group { new.gid } else { old.gid }))?;
    change(Change::Owner(old.uid, u32::MAX))?;
    let attributes = match attributes_to_keep(root, found) {
        Err(Errno::ACCESS) => Default::default(),
        attributes => attributes?,
    };
    match change(Change::RemoveXattr(ACCESS_ACL)) {
        Ok(()) | Err(Errno::NODATA | Errno::OPNOTSUPP) => {}
        failed => failed?,
    }
    attributes.iter().try_for_each(|(name, value)| change(Change::SetXattr(name, value)))?;
    let wanted = old.mode | new.mode & SETGID;
    change(Change::Mode(wanted | 0o700)).map(|()| (wanted | 0o700, wanted))
}

/// These make their changes at once, and so are no part of a plan, which may be made again.
impl Work<'_> {
    /// Moves the directory that `stage_directory` made to the hold.
    pub fn hold_directory(&mut self, found: Found, scratch: &[u8]) -> Result<Staging> {
        let root = self.site.root;
        let held = self.session.new_held_tree(root, self.writer.xid())?;
        let (disk, hold, name) = (&root.disk, held.directory.fd, held.name());
        disk.change(hold, name, Change::MoveFrom(found.parent.fd, scratch)).map_err(move_error)?;
        let born = inventory::begin(root, (hold, name), &found.path)?;
        // Or a power cut could leave it full, and under its scratch name or with no inventory.
        self.session.unsynced.add_directory(root, &held.directory)?;
        self.session.unsynced.sync(root)?;
        let old = found.stat.filter(|_| found.is_directory());
        let modes =
            old.map(|old| take_after_directory(root, &found, &old, (hold, name))).transpose();
        let modes = modes.map_err(|errno| Error::io(errno, ""))?;
        Ok(Staging { held, target: found.path, is_directory: true, born, modes, last_mode: None })
    }

    /// Makes an empty file in the hold, which takes after the one that it will replace.
    pub fn hold_file(&mut self, found: Found) -> Result<Staging> {
        let root = self.site.root;
        let (disk, held) = (&root.disk, self.session.new_held(root, self.writer.xid())?);
        let file = make_in_hold(root, &found, &held, 0o666).map_err(move_error)?;
        let new @ Stat { born, .. } = disk.stat(file.fd, b"").map_err(move_error)?;
        let build = || -> Io<Option<(u32, u32)>> {
            let Some(old) = found.stat else { return Ok(None) };
            take_after(root, &old, &attributes_to_keep(root, &found)?, &file, &new)?;
            let given = old.mode & !SETID | 0o600;
            disk.change(file.fd, b"", Change::Mode(given)).map(|()| Some((given, old.mode)))
        };
        let modes = build().map_err(move_error)?;
        if self.session.own_files.is_none() {
            self.session.hold.notes += 1;
            moved_in::write_note(root, (held.directory.fd, held.name()), born, &found)
                .map_err(move_error)?;
        }
        Ok(Staging { held, target: found.path, is_directory: false, born, modes, last_mode: None })
    }

    /// Remembers what was staged, and gives its absolute path.
    pub fn hand_out(&mut self, staging: Staging) -> PathBuf {
        let location = self.site.root.absolute(&staging.held.path);
        self.session.staged.insert(location.clone(), staging);
        location
    }

    /// Makes what was staged durable, as it is now, and ready to be published.
    pub fn seal(&mut self, location: &Path) -> Result<(Staging, Identity)> {
        let cause = "the transaction has nothing staged there";
        let staged = self.session.staged.remove(location);
        let mut staging = staged.ok_or_else(|| Error::new(ErrorKind::Argument, cause))?;
        let sealed = self.seal_in_hold(&mut staging);
        sealed.map_err(|error| error.in_file(&staging.target)).map(|identity| (staging, identity))
    }

    fn seal_in_hold(&mut self, staging: &mut Staging) -> Result<Identity> {
        let (root, failed) = (self.site.root, |errno| Error::io(errno, "reading what was staged"));
        let (disk, hold, name) = (&root.disk, staging.held.directory.fd, staging.held.name());
        let stat = disk.stat(hold, name).map_err(failed)?;
        let wanted = if staging.is_directory { FileType::Directory } else { FileType::Regular };
        if stat.file_type != wanted || stat.mount != root.home.1.mount {
            return Err(Error::io(
                Errno::STALE,
                "something else has taken the place of what was staged",
            ));
        }
        // A mode that the filling program chose stays.
        let unchosen = staging.modes.filter(|&(given, _)| given == stat.mode);
        let mut mode = unchosen.map_or(stat.mode, |(_, wanted)| wanted);
        // Moving a directory needs the right to write to it.
        if staging.is_directory
            && mode & 0o700 != 0o700
            && !disk.privileges().map_err(failed)?.over_all_files
        {
            (staging.last_mode, mode) = (Some(mode), mode | 0o700);
        }
        // So does a time.
        if !staging.is_directory && nanoseconds(stat.modified) == stat.changed {
            Stamp::of(root, self.writer.xid()).put((hold, name), &stat).map_err(failed)?;
        }
        let unsynced = &mut self.session.unsynced;
        if mode != stat.mode {
            disk.change(hold, name, Change::Mode(mode)).map_err(failed)?;
        }
        if staging.is_directory {
            refuse_mounts(root, hold, name)?;
            inventory::take(root, (hold, name), &staging.target)?;
            unsynced.add_tree(root, &staging.held.path)?;
        } else {
            unsynced.add(root, &staging.held.directory, name, &stat)?;
        }
        unsynced.sync(root)?;
        Ok(Identity::of(&**disk, hold, name, &stat))
    }
}
