//! Planning the operations that change an inode in place.

use std::path::Path;
use std::vec::Vec;

use smallvec::smallvec;

use super::operation::DEFAULT_MODE;
use super::planner::{Planner, irreversible};
use super::step::{Action, Step, stretch_bytes};
use crate::ErrorKind;
use crate::files::evidence::Stamp;
use crate::files::paths::resolve::{Found, Stop, outside};
use crate::files::records::inverse::{Contents, Inverse, Value};
use crate::files::records::payload::STAMPED;
use crate::files::root::Root;
use crate::os::disk::{Change, Errno, Fd, FileType, Io, Open};
use crate::os::error::Error;
use crate::os::file::File;
use crate::os::memory;

/// A write or a change of owner removes this attribute.
pub(super) const CAPABILITIES: &[u8] = b"security.capability";
const SETGID: u32 = 0o2000;

pub(super) fn check_mode(mode: u32) -> Result<u32, Error> {
    // A whole `st_mode` is accepted, as the system accepts it.
    if mode <= 0o177_777 {
        Ok(mode & 0o7777)
    } else {
        Err(Error::new(ErrorKind::Argument, "the mode is out of range"))
    }
}

/// `None` to leave it to the system.
pub(super) fn creation_mode(mode: u32) -> Result<Option<u32>, Error> {
    (mode != DEFAULT_MODE).then(|| check_mode(mode)).transpose()
}

fn attribute(root: &Root, dir: Fd, name: &[u8], attribute: &[u8]) -> Io<Option<Vec<u8>>> {
    match root.disk.xattr(dir, name, Some(attribute)) {
        // If attributes are not supported, the change itself will say so.
        Err(Errno::NODATA | Errno::OPNOTSUPP) => Ok(None),
        value => value.map(Some),
    }
}

/// What is to be restored beside the mode.
#[derive(Default)]
struct Before<'b> {
    owner: bool,
    xattr: Option<(&'b [u8], Option<&'b [u8]>)>,
    /// An offset, and the bytes that lay there.
    contents: Option<(u64, &'b [u8])>,
}

impl<'a> Planner<'_, '_, 'a> {
    fn target(&mut self, path: &Path) -> Result<Found, Stop> {
        let found = self.resolve(path, true)?;
        found.existing()?;
        if found.path.is_empty() {
            return Err(outside("the root itself cannot be changed").into());
        }
        Ok(found)
    }

    pub fn chmod(&mut self, path: &Path, mode: u32) -> Result<(), Stop> {
        let (mode, found) = (check_mode(mode)?, self.target(path)?);
        self.set_mode(found, mode)
    }

    pub fn set_mode(&mut self, found: Found, mode: u32) -> Result<(), Stop> {
        self.change_value(found, Before::default(), Action::Change(Change::Mode(mode))).map(drop)
    }

    pub fn chown(&mut self, path: &Path, uid: Option<u32>, gid: Option<u32>) -> Result<(), Stop> {
        let found = self.target(path)?;
        let (stat, privileges) = (found.existing()?, self.privileges()?);
        let (uid, gid) = (uid.unwrap_or(u32::MAX), gid.unwrap_or(u32::MAX));
        let may_leave = stat.uid == self.root.disk.user()
            && [u32::MAX, stat.uid].contains(&uid)
            && privileges.groups.contains(&gid);
        if may_leave && !privileges.groups.contains(&stat.gid) && !privileges.over_all_files {
            return Err(irreversible(
                "this user is not in the file's group, and could not give the file back to it",
            ));
        }
        let capabilities = self.capabilities(found.parent.fd, found.name())?;
        let xattr = capabilities.as_deref().map(|value| (CAPABILITIES, Some(value)));
        self.change_value(
            found,
            Before { owner: true, xattr, contents: None },
            Action::Change(Change::Owner(uid, gid)),
        )
        .map(drop)
    }

    /// Sets an attribute, or with `None` removes it.
    pub fn change_xattr(
        &mut self,
        path: &Path,
        name: &'a [u8],
        value: Option<&'a [u8]>,
    ) -> Result<(), Stop> {
        if name.contains(&0) {
            return Err(
                Error::new(ErrorKind::Argument, "an attribute's name holds a zero byte").into()
            );
        }
        let (found, disk) = (self.target(path)?, &self.root.disk);
        let before = match attribute(self.root, found.parent.fd, found.name(), name) {
            Err(Errno::ACCESS) if disk.check_writable(found.parent.fd, found.name()).is_ok() => {
                return Err(irreversible(
                    "this user may not read the attribute, and so could not restore it",
                ));
            }
            before => before?,
        };
        let change = value.map_or(Change::RemoveXattr(name), |value| Change::SetXattr(name, value));
        let before = Before { xattr: Some((name, before.as_deref())), ..Before::default() };
        self.change_value(found, before, Action::Change(change)).map(drop)
    }

    /// A write or a truncate, which may destroy the bytes from `start` to `end`.
    pub(super) fn change_contents(
        &mut self,
        path: &Path,
        start: u64,
        end: u64,
        action: Action<'a>,
    ) -> Result<(), Stop> {
        if i64::try_from(start).is_err() {
            return Err(Errno::INVAL.into());
        }
        let (root, found) = (self.root, self.resolve(path, true)?);
        let stat = found.existing()?;
        match stat.file_type {
            FileType::Regular => {}
            FileType::Directory => Err(Errno::ISDIR)?,
            _ => Err(Error::io(Errno::INVAL, "only a regular file's contents can be restored"))?,
        }
        let (is_empty_write, end) = (start == end, end.min(stat.size_bytes));
        let open = |how| File::open(&root.disk, found.parent.fd, found.name(), how);
        let is_own = stat.uid == root.disk.user();
        let to_read_too = if is_own { Open::Unseen } else { Open::ReadWrite };
        let file = match open(if start < end { to_read_too } else { Open::Write }) {
            Err(Errno::ACCESS) if open(Open::Write).is_ok() => {
                return Err(irreversible(
                    "this user may not read the file, and so could not restore it",
                ));
            }
            file => file?,
        };
        if is_empty_write {
            return Ok(());
        }
        if !is_own && !self.privileges()?.over_all_files {
            return Err(irreversible(
                "the file is another user's, so its time could not be restored",
            ));
        }
        // A short stretch with no hole goes into the first record. Only a run of zeros can be one.
        let length =
            Some(end.saturating_sub(start)).filter(|&length| length <= stretch_bytes(root));
        let mut bytes = memory::filled(0, length.unwrap_or(0) as usize)?;
        let read = root.disk.read(file.fd, start, &mut bytes)?;
        let is_solid = |(first, last)| first <= start && end <= last;
        let is_whole = start + read as u64 >= end
            && (!bytes.chunks_exact(256).any(|run| run == [0; 256])
                || root.disk.next_data(file.fd, start)?.is_some_and(is_solid));
        let capabilities = self.capabilities(file.fd, b"")?;
        let before = Before {
            owner: false,
            xattr: capabilities.as_deref().map(|value| (CAPABILITIES, Some(value))),
            contents: Some((start, if is_whole { &bytes } else { &[] })),
        };
        let step = self.change_value(found, before, action)?;
        (step.file, step.is_needed) =
            (Some(file), !is_whole || (start < end && matches!(action, Action::Truncate(_))));
        step.unlogged = (!is_whole).then_some((start, end));
        Ok(())
    }

    fn capabilities(&self, dir: Fd, name: &[u8]) -> Result<Option<Vec<u8>>, Stop> {
        let held = attribute(self.root, dir, name, CAPABILITIES)?;
        if held.is_some() && !self.privileges()?.over_file_capabilities {
            return Err(irreversible(
                "the change would remove file capabilities that this user could not restore",
            ));
        }
        Ok(held)
    }

    fn change_value(
        &mut self,
        mut found: Found,
        before: Before<'_>,
        action: Action<'a>,
    ) -> Result<&mut Step<'a>, Stop> {
        let (identity, key) = self.claim(&mut found)?;
        let stat = found.existing()?;
        if stat.mode & SETGID != 0 && stat.uid == self.root.disk.user() {
            let privileges = self.privileges()?;
            if !privileges.over_all_files && !privileges.groups.contains(&stat.gid) {
                return Err(irreversible(
                    "this user is not in the file's group, and could not restore its setgid bit",
                ));
            }
        }
        let (size_bytes, modified) = (stat.size_bytes, stat.modified);
        let value = Value {
            place: found.place(),
            identity,
            mode: stat.mode,
            owner: before.owner.then_some((stat.uid, stat.gid)),
            xattr: before.xattr,
            contents: before.contents.map(|(offset, bytes)| Contents {
                size_bytes,
                modified,
                offset,
                hole_bytes: 0,
                bytes,
            }),
        };
        let is_stamped = value.contents.is_some()
            && Stamp::of(self.root, self.guard.writer.xid()).fits(&stat)
            && !self.session.own_files.as_ref().is_some_and(|own| own.contains(&key));
        let step = Step {
            flags: if is_stamped { STAMPED } else { 0 },
            stat: Some(stat),
            is_needed: false,
            ..Step::new(smallvec![key], Inverse::Value(value), action)
        };
        self.plan.touched.push(found);
        Ok(self.plan.step.insert(step))
    }
}
