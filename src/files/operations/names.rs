//! Planning the operations that make, move and remove names.
//!
//! Each is a move that destroys nothing. A file is built in the hold and moved in; what is removed
//! or replaced is moved to the hold. A directory or a link inherits from where it is made, so it is
//! made beside its name, under one that was logged first.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use smallvec::smallvec;
use xxhash_rust::xxh3::xxh3_64;

use super::planner::{Planner, irreversible};
use super::step::{Action, Keys, Step, Then, move_error};
use super::values::{check_mode, creation_mode};
use crate::ErrorKind;
use crate::files::evidence::rough_size;
use crate::files::hold::Unlogged;
use crate::files::paths::keys;
use crate::files::paths::resolve::{Ending, Found, Stop, check_text, outside};
use crate::files::records::inverse::{Inverse, Likeness, Place};
use crate::files::records::payload::STAMPED;
use crate::files::root::Root;
use crate::os::disk::{Change, Errno, Fd, FileType, Io, Open, Stat};
use crate::os::error::{Error, Result};
use crate::os::file::File;

const STICKY: u32 = 0o1000;
/// A rename over another file reads this much, so that a copy of the root can tell the two apart.
const MOST_HASHED_BYTES: u64 = 16 << 10;

pub(super) fn refuse_mounts(root: &Root, dir: Fd, name: &[u8]) -> Result<()> {
    let found = root.disk.mount_beneath(dir, name);
    let Some(point) = found.map_err(|errno| Error::io(errno, "reading the mount table"))? else {
        return Ok(());
    };
    let cause = std::format!("the tree holds a mount, at {:?}", OsStr::from_bytes(&point));
    Err(Error::new(ErrorKind::Io, cause).with_errno(Errno::BUSY))
}

impl<'a> Planner<'_, '_, 'a> {
    /// The system looks at a directory's permissions before most other objections.
    fn refuse(&self, found: &Found, errno: Errno) -> Stop {
        self.root.disk.check_writable(found.parent.fd, b"").err().unwrap_or(errno).into()
    }

    /// An entry that must not exist yet.
    fn vacant(&mut self, path: &Path, is_directory: bool) -> Result<Found, Stop> {
        match self.resolve(path, false)? {
            Found { stat: Some(_), .. } => Err(Errno::EXIST.into()),
            Found { ending: Ending::Slash, .. } if !is_directory => Err(Errno::NOENT.into()),
            found => Ok(found),
        }
    }

    fn moves(&mut self, keys: Keys, inverse: Inverse<'_>) -> &mut Step<'a> {
        self.plan.step.insert(Step::new(keys, inverse, Action::Move))
    }

    pub fn create(&mut self, path: &Path, mode: u32) -> Result<(), Stop> {
        creation_mode(mode)?;
        match self.resolve(path, false)? {
            Found { ending: Ending::Slash, .. } => Err(Errno::ISDIR.into()),
            Found { stat: Some(_), .. } => Err(Errno::EXIST.into()),
            found => self.place_staged(found),
        }
    }

    pub fn replace(&mut self, path: &Path) -> Result<(), Stop> {
        let found = self.for_new_contents(path)?;
        self.place_staged(found)
    }

    pub fn mkdir(&mut self, path: &Path, mode: u32) -> Result<(), Stop> {
        let (mode, found) = (check_mode(mode)?, self.vacant(path, true)?);
        self.make_beside(found, Change::MakeDirectory(mode));
        Ok(())
    }

    pub fn symlink(&mut self, target: &'a Path, path: &Path) -> Result<(), Stop> {
        let target = target.as_os_str().as_bytes();
        check_text(target)?;
        let found = self.vacant(path, false)?;
        self.make_beside(found, Change::Symlink(target));
        Ok(())
    }

    /// Gives the scratch name.
    pub(super) fn make_beside(&mut self, found: Found, change: Change<'a>) -> std::string::String {
        let name = self.session.new_scratch_name(self.guard.writer.xid());
        let (parent_inode, name_key) = (found.parent.inode, found.name_key());
        let scratch =
            Inverse::Scratch(Place { parent_inode, path: &found.parent.path_of(name.as_bytes()) });
        let keys: Keys = smallvec![keys::name(found.parent.key, name.as_bytes()), name_key];
        let then = Some(Then { parent_inode, to: found.path.clone(), name_keys: keys.clone() });
        self.plan.step = Some(Step { then, ..Step::new(keys, scratch, Action::Change(change)) });
        self.plan.touched.push(found);
        name
    }

    pub fn link(&mut self, existing: &Path, path: &Path) -> Result<(), Stop> {
        let mut source = self.resolve(existing, existing.as_os_str().as_bytes().ends_with(b"/"))?;
        let stat = source
            .existing()
            .map_err(|errno| Error::io(errno, "").in_file(existing.as_os_str().as_bytes()))?;
        let found = self.vacant(path, false)?;
        if source.is_directory() {
            return Err(self.refuse(&found, Errno::PERM));
        }
        self.check_sticky(&found, &stat)?;
        let ((identity, key), held) = (self.claim(&mut source)?, self.new_held()?);
        let link = Change::LinkTo(source.parent.fd, source.name());
        self.root.disk.change(held.directory.fd, held.name(), link).map_err(move_error)?;
        let link = Unlogged::new(self.root, held);
        self.session.unsynced.add_directory(self.root, &link.held.directory)?;
        self.moves(
            smallvec![found.name_key(), key],
            Inverse::Move([link.held.place(), found.place()], identity),
        )
        .flags = STAMPED;
        self.plan.link = Some(link);
        self.plan.touched.extend([source, found]);
        Ok(())
    }

    /// Takes a file, or the first name along its path that is missing, and changes nothing.
    pub fn lock(&mut self, path: &Path) -> Result<(), Stop> {
        let found = match (self.resolve(path, true), path.parent()) {
            (Err(Stop::Failed(error)), Some(parent))
                if error.is(Errno::NOENT) && parent != Path::new("") =>
            {
                // If the parent is there, it is a link in the last place that leads nowhere.
                return self.lock(parent).map_err(|stop| match stop {
                    Stop::Failed(other) if other.is(Errno::ISDIR) => error.into(),
                    stop => stop,
                });
            }
            (found, _) => found?,
        };
        if found.is_directory() {
            return Err(Errno::ISDIR.into());
        }
        self.take(found)
    }

    pub fn take(&mut self, mut found: Found) -> Result<(), Stop> {
        let file = found.stat.map(|_| self.claim(&mut found)).transpose()?;
        let key = file.map_or(found.name_key(), |(_, key)| key);
        if !self.guard.check(key)? {
            let inverse = Inverse::Lock(found.place(), file.map(|(identity, _)| identity));
            self.plan.step = Some(Step::new(smallvec![key], inverse, Action::Nothing));
            self.plan.touched.push(found);
        }
        Ok(())
    }

    /// Anyone may put a file into a sticky directory, but not everyone may take it out again.
    pub fn check_sticky(&self, into: &Found, moved: &Stat) -> Result<(), Stop> {
        let (disk, user) = (&self.root.disk, self.root.disk.user());
        if moved.uid != user {
            let parent = disk.stat(into.parent.fd, b"")?;
            if parent.mode & STICKY != 0 && parent.uid != user && !self.privileges()?.over_all_files
            {
                disk.check_writable(into.parent.fd, b"")?;
                return Err(irreversible(
                    "this user could not take another's file out of that sticky directory again",
                ));
            }
        }
        Ok(())
    }

    pub fn unlink(&mut self, path: &Path) -> Result<(), Stop> {
        let found = self.resolve(path, false)?;
        match (found.existing()?.file_type, found.ending) {
            (FileType::Directory, Ending::Name) => Err(self.refuse(&found, Errno::ISDIR)),
            (FileType::Directory, _) => Err(Errno::ISDIR.into()),
            _ => self.remove(found),
        }
    }

    pub fn rmdir(&mut self, path: &Path) -> Result<(), Stop> {
        let found = self.resolve(path, false)?;
        match (found.stat.ok_or(Errno::NOENT)?.file_type, found.ending) {
            (_, Ending::Dot) => Err(Errno::INVAL.into()),
            (_, Ending::DotDot) => Err(Errno::NOTEMPTY.into()),
            (FileType::Directory, _) => {
                self.ready_to_remove(found)?.map_or(Ok(()), |found| self.remove(found))
            }
            _ => Err(self.refuse(&found, Errno::NOTDIR)),
        }
    }

    pub fn rmtree(&mut self, path: &Path) -> Result<(), Stop> {
        let found = self.resolve(path, false)?;
        match (found.stat.ok_or(Errno::NOENT)?.file_type, found.ending) {
            _ if found.path.is_empty() => Err(outside("the root itself cannot be removed").into()),
            (_, Ending::Dot | Ending::DotDot) => Err(Errno::INVAL.into()),
            (FileType::Directory, _) => {
                self.ready_to_hold(found)?.map_or(Ok(()), |found| self.remove(found))
            }
            _ => Err(Errno::NOTDIR.into()),
        }
    }

    /// Checks that a whole tree can go to the hold. `None` is as in `ready_to_remove`.
    pub fn ready_to_hold(&mut self, found: Found) -> Result<Option<Found>, Stop> {
        self.guard.exclude_others(keys::inode(self.root, &found.existing()?))?;
        self.check_mounts(&found)?;
        self.ready_to_move(found, Ok(()))
    }

    /// A mount would move with its tree, and could then be neither used nor freed.
    pub fn check_mounts(&self, found: &Found) -> Result<(), Stop> {
        if found.existing()?.mount != found.parent.mount {
            return Err(move_error(Errno::BUSY).into());
        }
        refuse_mounts(self.root, found.parent.fd, found.name()).map_err(Stop::Failed)
    }

    fn remove(&mut self, mut found: Found) -> Result<(), Stop> {
        let ((identity, key), held) = (self.claim(&mut found)?, self.new_held()?);
        self.session.unsearched.search_or_add(self.root, &found, &held)?;
        self.moves(
            smallvec![found.name_key(), key],
            Inverse::Move([found.place(), held.place()], identity),
        )
        .flags = rough_size(found.existing()?.size_bytes);
        self.plan.touched.push(found);
        Ok(())
    }

    /// Checks that a directory is empty. Seeing that, and moving it, need permissions on it that
    /// removing it does not: if they are missing, this plans a step that grants them, and gives `None`.
    fn ready_to_remove(&mut self, found: Found) -> Result<Option<Found>, Stop> {
        let (disk, stat) = (&self.root.disk, found.existing()?);
        self.guard.exclude_others(keys::inode(self.root, &stat))?;
        let mut is_empty = true;
        let listed = disk.list(found.parent.fd, found.name(), &mut |_| {
            is_empty = false;
            false
        });
        if !is_empty {
            return Err(self.refuse(&found, Errno::NOTEMPTY));
        }
        self.ready_to_move(found, listed)
    }

    fn ready_to_move(&mut self, found: Found, listed: Io<()>) -> Result<Option<Found>, Stop> {
        let (disk, stat) = (&self.root.disk, found.existing()?);
        match listed.and_then(|()| disk.check_writable(found.parent.fd, found.name())) {
            Err(Errno::ACCESS) => disk.check_writable(found.parent.fd, b"")?,
            allowed => return Ok(allowed.map(|()| Some(found))?),
        }
        if stat.uid != disk.user() || stat.mode & 0o600 == 0o600 {
            return Err(irreversible(
                "this user may not read and write the directory, and so could not keep it for a rollback",
            ));
        }
        self.set_mode(found, stat.mode | 0o600)?;
        self.plan.step.iter_mut().for_each(|step| step.is_needed = true);
        self.plan.is_preliminary = true;
        Ok(None)
    }

    pub fn rename(&mut self, old: &Path, new: &Path) -> Result<(), Stop> {
        let (mut from, mut to) = (self.resolve(old, false)?, self.resolve(new, false)?);
        let stat = self.check_rename(&from, &to)?;
        if to.stat.is_some_and(|there| (there.device, there.inode) == (stat.device, stat.inode)) {
            return Ok(());
        }
        if to.stat.is_some() && from.is_directory() != to.is_directory() {
            self.root.disk.check_writable(from.parent.fd, b"")?;
            return Err(
                self.refuse(&to, if to.is_directory() { Errno::ISDIR } else { Errno::NOTDIR })
            );
        }
        self.check_sticky(&to, &stat)?;
        if to.is_directory() {
            self.root.disk.check_writable(from.parent.fd, b"")?;
            if from.parent.key != to.parent.key {
                self.root.disk.check_writable(from.parent.fd, from.name())?;
            }
            let Some(ready) = self.ready_to_remove(to)? else { return Ok(()) };
            to = ready;
        }
        let (identity, key) = self.claim(&mut from)?;
        let mut keys: Keys = smallvec![from.name_key(), to.name_key(), key];
        if let Some(displaced) = to.stat {
            // The two change places, so that the new name is never missing; then the old one goes.
            self.check_sticky(&from, &displaced)?;
            let ((other, other_key), held) = (self.claim(&mut to)?, self.new_held()?);
            keys.push(other_key);
            let then = Then {
                parent_inode: held.directory.inode,
                to: held.path,
                name_keys: smallvec![from.name_key()],
            };
            let (places, likeness) = (
                [from.place(), to.place()],
                Likeness::of(&displaced, self.hash_if_small(&from, &stat)),
            );
            self.moves(keys, Inverse::Exchange(places, [identity, other], likeness)).then =
                Some(then);
        } else {
            self.moves(keys, Inverse::Move([from.place(), to.place()], identity));
        }
        self.plan.touched.extend([from, to]);
        Ok(())
    }

    /// The hash of a small file's contents, or else 0.
    fn hash_if_small(&self, found: &Found, stat: &Stat) -> u64 {
        if stat.file_type != FileType::Regular || stat.size_bytes > MOST_HASHED_BYTES {
            return 0;
        }
        let (disk, mut contents) = (&self.root.disk, std::vec![0; stat.size_bytes as usize]);
        let file = File::open(disk, found.parent.fd, found.name(), Open::Read);
        let read = file.and_then(|file| disk.read(file.fd, 0, &mut contents));
        read.map_or(0, |count| xxh3_64(&contents[..count]))
    }

    /// The objections that the system raises first, in its order.
    fn check_rename(&self, from: &Found, to: &Found) -> Result<Stat, Stop> {
        if from.parent.mount != to.parent.mount {
            return Err(
                Error::io(Errno::XDEV, "the two names are on different file systems").into()
            );
        }
        if from.is_dotted() || to.is_dotted() {
            return Err(Errno::BUSY.into());
        }
        let stat = from.existing()?;
        if to.ending == Ending::Slash && !from.is_directory() {
            return Err(Errno::NOTDIR.into());
        }
        if to.is_beneath(keys::inode(self.root, &stat)) {
            return Err(Errno::INVAL.into());
        }
        if to.stat.is_some_and(|there| from.is_beneath(keys::inode(self.root, &there))) {
            return Err(Errno::NOTEMPTY.into());
        }
        Ok(stat)
    }
}
