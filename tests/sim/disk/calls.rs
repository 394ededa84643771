//! The system calls, for a user with every privilege and a umask of 022.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use rescind::store::disk::{
    Boot, Change, Disk, Errno, Fd, FileType, Io, Lock, Open, Privileges, Reach, Stat,
};

use super::contents::SECTOR_BYTES;
use super::{Feature, Id, Machine, ROOT, Sim, State, Synced};
use crate::{bystander, host, turns};

const UMASK: u32 = 0o022;

impl Machine {
    fn open(&mut self, id: Id) -> Fd {
        let fd = self.descriptors.last_key_value().map_or(3, |(fd, _)| fd + 1);
        self.descriptors.insert(fd, id);
        fd
    }

    /// The directory in which a new name may be made.
    fn vacancy(&self, dir: Fd, name: &[u8]) -> Io<Id> {
        match self.find(dir, name) {
            Ok(_) => Err(Errno::EXIST),
            Err(Errno::NOENT) => self
                .find(dir, b"")
                .ok()
                .filter(|&id| id == ROOT || self.parent(id).is_some())
                .ok_or(Errno::NOENT),
            Err(errno) => Err(errno),
        }
    }

    fn make_named(
        &mut self,
        dir: Fd,
        name: &[u8],
        file_type: FileType,
        mode: u32,
        bytes: &[u8],
    ) -> Io<Id> {
        let (parent, id) = (self.vacancy(dir, name)?, self.make(file_type, mode, bytes));
        self.name(vec![(parent, name.to_vec(), Some(id))]);
        Ok(id)
    }

    fn rename(
        &mut self,
        (from, old): (Fd, &[u8]),
        (to, new): (Fd, &[u8]),
        exchange: bool,
    ) -> Io<()> {
        let (source, moved) = (self.find(from, b"")?, self.find(from, old)?);
        let (target, other) = if exchange {
            (self.find(to, b"")?, Some(self.find(to, new)?))
        } else {
            (self.vacancy(to, new)?, None)
        };
        if self.ancestry(target).any(|id| id == moved)
            || self.ancestry(source).any(|id| Some(id) == other)
        {
            return Err(Errno::INVAL);
        }
        self.name(vec![(source, old.to_vec(), other), (target, new.to_vec(), Some(moved))]);
        Ok(())
    }

    fn remove(&mut self, dir: Fd, name: &[u8], is_directory: bool) -> Io<()> {
        let inode = &self.inodes[&self.find(dir, name)?];
        match (inode.file_type == FileType::Directory, is_directory) {
            (true, false) => return Err(Errno::ISDIR),
            (false, true) => return Err(Errno::NOTDIR),
            _ if !inode.entries.is_empty() => return Err(Errno::NOTEMPTY),
            _ => self.name(vec![(self.find(dir, b"")?, name.to_vec(), None)]),
        }
        Ok(())
    }

    fn set_attribute(&mut self, id: Id, change: Change<'_>) -> Io<()> {
        let (file_type, attributes) = (self.inodes[&id].file_type, self.change(id, false));
        match change {
            Change::Mode(_) if file_type == FileType::Symlink => return Err(Errno::OPNOTSUPP),
            Change::SetXattr(..) if file_type == FileType::Symlink => return Err(Errno::PERM),
            Change::Mode(mode) => attributes.mode = mode & 0o7777,
            Change::Owner(uid, gid) => {
                attributes.uid = if uid == u32::MAX { attributes.uid } else { uid };
                attributes.gid = if gid == u32::MAX { attributes.gid } else { gid };
                if file_type == FileType::Regular {
                    attributes.mode &= if attributes.mode & 0o010 == 0 { !0o4000 } else { !0o6000 };
                }
            }
            Change::Modified(time) => attributes.modified = time,
            Change::SetXattr(key, value) => {
                drop(attributes.xattrs.insert(key.to_vec(), value.to_vec()))
            }
            Change::RemoveXattr(key) => drop(attributes.xattrs.remove(key).ok_or(Errno::NODATA)?),
            _ => unreachable!(),
        }
        Ok(())
    }
}

impl State {
    /// A file whose bytes are about to change.
    fn touch(&mut self, fd: Fd) -> Io<&mut super::contents::Contents> {
        let id = self.machine.find(fd, b"")?;
        self.machine.change(id, true);
        // No one looks at the times of the store's own files, and their versions would pile up.
        if ["log", "hint", "checkpoint.0", "checkpoint.1"]
            .iter()
            .any(|name| self.own_file(name) == Some(id))
        {
            self.machine.sync_attributes(id);
        }
        Ok(self.contents(id))
    }
}

impl Sim {
    fn sync_now(&self, fd: Fd, reach: Reach, kind: Synced) -> Io<()> {
        let (mut state, outcome) = self.alter("sync", false);
        let (id, state) = (state.machine.find(fd, b"")?, &mut *state);
        let reports = !self.is_reliable && reach != Reach::FileSystem;
        if reports && std::mem::take(&mut state.machine.inode(id).has_error) {
            state.failures += 1;
            return Err(Errno::IO);
        }
        if reach == Reach::FileSystem && std::mem::take(&mut state.has_error) && !state.is_overlay {
            return Err(Errno::IO);
        }
        if !self.is_reliable && state.plan.ignored == Some(kind) {
            return outcome;
        }
        let only = (reach != Reach::FileSystem).then_some(id);
        for id in only.map_or_else(|| state.machine.inodes.keys().copied().collect(), |id| vec![id])
        {
            // The host is not told of a failure in its own file by someone else's sync.
            if outcome.is_ok() || state.machine.inodes[&ROOT].entries.get(host::FILE) != Some(&id) {
                let inode = state.machine.inode(id);
                // One file in four is hit when all are written back.
                let is_spared = outcome.is_ok() || only.is_none() && state.rng.u8(..4) != 0;
                inode.contents.sync(|| {
                    inode.has_error |= !is_spared && only.is_none();
                    is_spared || state.rng.bool()
                });
            }
            if outcome.is_ok() && reach != Reach::Data {
                state.machine.sync_attributes(id);
            }
        }
        if outcome.is_ok() && reach != Reach::Data {
            state.machine.sync_names(only);
        }
        outcome
    }
}

impl Disk for Sim {
    fn open_root(&self, _: &[u8]) -> Io<(Fd, Vec<u8>)> {
        Ok((self.look()?.machine.open(ROOT), b"/root".to_vec()))
    }

    fn open(&self, dir: Fd, name: &[u8], how: Open) -> Io<Fd> {
        // The store opens this one under a lock that all the threads of a real process share.
        let machine = &mut if name == b"lock" { self.look_at_once() } else { self.look() }?.machine;
        let id = match (machine.find(dir, name), how) {
            (Err(Errno::NOENT), Open::Create) => {
                machine.make_named(dir, name, FileType::Regular, 0o600, b"")?
            }
            (found, _) => found?,
        };
        let id = match (machine.inodes[&id].file_type, how) {
            (FileType::Directory, Open::Unnamed(mode)) => {
                machine.make(FileType::Regular, mode & !UMASK, b"")
            }
            (FileType::Directory, Open::Lookup | Open::Read) => id,
            (FileType::Directory, _) => return Err(Errno::ISDIR),
            (_, Open::Lookup | Open::Unnamed(_)) => return Err(Errno::NOTDIR),
            (FileType::Symlink, _) => return Err(Errno::LOOP),
            _ => id,
        };
        let fd = machine.open(id);
        if name == b"lock" {
            turns::note_lock_file(fd);
        }
        Ok(fd)
    }

    fn close(&self, fd: Fd) {
        let machine = &mut self.state().machine;
        machine.descriptors.remove(&fd).expect("a descriptor was closed twice");
        machine.locks.retain(|lock| lock.0 != fd);
    }

    fn read(&self, fd: Fd, offset: u64, into: &mut [u8]) -> Io<usize> {
        let machine = &mut self.look()?.machine;
        let bytes = machine
            .inode(machine.find(fd, b"")?)
            .contents
            .bytes()
            .get(offset as usize..)
            .unwrap_or_default();
        let count = bytes.len().min(into.len());
        into[..count].copy_from_slice(&bytes[..count]);
        Ok(count)
    }

    fn write(&self, fd: Fd, offset: u64, bytes: &[u8]) -> Io<()> {
        let (mut state, outcome) = self.alter("write", false);
        let id = state.machine.find(fd, b"")?;
        let room = state.machine.inode(id).contents.bytes().len().next_multiple_of(4096);
        if state.plan.is_full && !self.is_reliable && offset as usize + bytes.len() > room {
            return Err(Errno::NOSPC);
        }
        if !self.is_reliable {
            state.check_space(id, offset, bytes.len())?;
        }
        let count = if outcome.is_ok() { bytes.len() } else { state.rng.usize(..=bytes.len()) };
        let is_rounded = outcome.is_err() && state.plan.fails_between_sectors;
        let count =
            count.saturating_sub(if is_rounded { (offset as usize + count) % 512 } else { 0 });
        if count != 0 {
            state.touch(fd)?.write(offset as usize, &bytes[..count]);
        }
        outcome
    }

    fn set_size(&self, fd: Fd, size_bytes: u64) -> Io<()> {
        let (mut state, outcome) = self.alter("set_size", false);
        outcome?;
        state.touch(fd).map(|contents| contents.resize(size_bytes as usize))
    }

    fn allocate(&self, fd: Fd, offset: u64, size_bytes: u64) -> Io<()> {
        if self.lacks(Feature::Allocation) {
            return Err(Errno::OPNOTSUPP);
        }
        let end = offset + size_bytes;
        let grows = self.reliable().stat(fd, b"")?.size_bytes < end;
        let (mut state, outcome) = self.alter("allocate", grows);
        if outcome.map(|()| grows)? {
            let id = state.machine.find(fd, b"")?;
            state.check_space(id, offset, size_bytes as usize)?;
            state.touch(fd)?.resize(end as usize);
        }
        Ok(())
    }

    fn punch(&self, fd: Fd, offset: u64, size_bytes: u64) -> Io<()> {
        let (mut state, outcome) = self.alter("punch", false);
        let contents = outcome.and_then(|()| state.touch(fd))?;
        let count = contents.bytes().len().saturating_sub(offset as usize).min(size_bytes as usize);
        contents.write(offset as usize, &vec![0; count]);
        Ok(())
    }

    /// A sector of zeros counts as a hole.
    fn next_data(&self, fd: Fd, offset: u64) -> Io<Option<(u64, u64)>> {
        let machine = &mut self.look()?.machine;
        let bytes = machine.inode(machine.find(fd, b"")?).contents.bytes();
        let mut sectors = bytes
            .chunks(SECTOR_BYTES)
            .zip((0..).step_by(SECTOR_BYTES))
            .skip(offset as usize / SECTOR_BYTES);
        let is_hole = |sector: &[u8]| sector.iter().all(|&byte| byte == 0);
        let start =
            sectors.find(|(sector, _)| !is_hole(sector)).map(|(_, start)| offset.max(start));
        let end =
            sectors.find(|(sector, _)| is_hole(sector)).map_or(bytes.len() as u64, |(_, end)| end);
        Ok(start.filter(|&start| start < end).map(|start| (start, end)))
    }

    fn sync(&self, fd: Fd, reach: Reach) -> Io<()> {
        let state = self.state();
        let kind = state.kind_of_sync(state.machine.find(fd, b"")?, reach);
        drop(state);
        let pause = || {
            if matches!(kind, Synced::Index | Synced::Stamps | Synced::Checkpoint) {
                bystander::pause()
            }
        };
        pause();
        self.sync_now(fd, reach, kind).inspect(|()| pause())
    }

    fn map(&self, fd: Fd, offset: u64, size_bytes: usize) -> Io<NonNull<u8>> {
        let mut state = self.look()?;
        let id = state.machine.find(fd, b"")?;
        if !state.mapped.contains(&id) {
            state.mapped.push(id);
        }
        Ok(state.contents(id).map(offset as usize, size_bytes))
    }

    unsafe fn unmap(&self, _: NonNull<u8>, _: usize) {}

    fn lock(&self, fd: Fd, byte: u64, how: Lock) -> Io<bool> {
        let locks = &mut self.look()?.machine.locks;
        let is_free = !locks.iter().any(|lock| lock.0 != fd && lock.1 == byte);
        locks.retain(|&lock| lock != (fd, byte));
        locks.extend((is_free && how != Lock::Release).then_some((fd, byte)));
        Ok(is_free)
    }

    fn is_locked(&self, fd: Fd, first_byte: u64, count: u64) -> Io<bool> {
        let machine = &self.look()?.machine;
        let is_beside = |other| other != fd && machine.find(other, b"") == machine.find(fd, b"");
        let bytes = first_byte..first_byte + count;
        Ok(machine.locks.iter().any(|lock| bytes.contains(&lock.1) && is_beside(lock.0)))
    }

    /// Time passes only for a sleeper whom nothing has woken by its next turn.
    fn sleep(&self, word: &AtomicU32, seen: u32, limit: Duration) -> Duration {
        let has_company = turns::offer() || bystander::give_way();
        assert!(has_company || word.load(SeqCst) != seen, "the only thread waits");
        if word.load(SeqCst) == seen { limit } else { Duration::ZERO }
    }

    fn wake(&self, _: &AtomicU32, _: u32) {}

    fn stat(&self, dir: Fd, name: &[u8]) -> Io<Stat> {
        let [has_identity, has_mount] =
            [Feature::Identity, Feature::MountId].map(|each| u64::from(!self.lacks(each)));
        let machine = &mut self.look()?.machine;
        let id = machine.find(dir, name)?;
        let (copies, is_mount_unique) = (machine.copies, !machine.kernel.reuses_mount_ids);
        let mount = 1 + copies + if is_mount_unique { machine.mounts } else { 0 };
        let inode = machine.inode(id);
        let (size_bytes, &super::Attributes { mode, uid, gid, modified, changed, .. }) =
            (inode.contents.bytes().len() as u64, inode.attributes());
        let (file_type, inode, born, links) =
            (inode.file_type, inode.number, inode.born, inode.links);
        Ok(Stat {
            file_type,
            mode,
            uid,
            gid,
            size_bytes,
            modified,
            changed,
            links,
            allocated_bytes: size_bytes,
            inode,
            born: born * has_identity,
            device: 1,
            mount: mount * has_mount,
            is_mount_unique,
        })
    }

    fn generation(&self, dir: Fd, name: &[u8]) -> u64 {
        if self.lacks(Feature::Identity) {
            return 0;
        }
        let machine = &self.state().machine;
        machine.find(dir, name).map_or(0, |id| id + (machine.copies << 32))
    }

    fn list(&self, dir: Fd, name: &[u8], visit: &mut dyn FnMut(&[u8]) -> bool) -> Io<()> {
        let mut state = self.look()?;
        let id = state.machine.find(dir, name)?;
        let inode = state.machine.inode(id);
        let entries = (inode.file_type == FileType::Directory)
            .then(|| inode.entries.clone())
            .ok_or(Errno::NOTDIR)?;
        drop(state);
        entries.keys().all(|name| visit(name));
        Ok(())
    }

    fn subdirectories(&self, dir: Fd) -> Io<Vec<Vec<u8>>> {
        let machine = &self.look()?.machine;
        Ok(machine.inodes[&machine.find(dir, b"")?].entries.keys().cloned().collect())
    }

    fn mount_beneath(&self, _: Fd, _: &[u8]) -> Io<Option<Vec<u8>>> {
        self.look().map(|_| None)
    }

    fn read_link(&self, dir: Fd, name: &[u8]) -> Io<Vec<u8>> {
        let machine = &mut self.look()?.machine;
        let inode = machine.inode(machine.find(dir, name)?);
        (inode.file_type == FileType::Symlink)
            .then(|| inode.contents.bytes().to_vec())
            .ok_or(Errno::INVAL)
    }

    fn xattr(&self, dir: Fd, name: &[u8], attribute: Option<&[u8]>) -> Io<Vec<u8>> {
        let machine = &self.look()?.machine;
        let xattrs = &machine.inodes[&machine.find(dir, name)?].attributes().xattrs;
        match attribute {
            Some(key) => xattrs.get(key).cloned().ok_or(Errno::NODATA),
            None => Ok(xattrs.keys().flat_map(|key| key.iter().copied().chain([0])).collect()),
        }
    }

    fn check_writable(&self, dir: Fd, name: &[u8]) -> Io<()> {
        self.look()?.machine.find(dir, name).map(drop)
    }

    fn change(&self, dir: Fd, name: &[u8], change: Change<'_>) -> Io<()> {
        if matches!(change, Change::ExchangeWith(..)) && self.lacks(Feature::Exchange) {
            return Err(Errno::INVAL);
        }
        let needs_space = matches!(change, Change::MakeDirectory(_) | Change::Symlink(_));
        let (mut state, outcome) = self.alter("change", needs_space);
        let machine = outcome.map(|()| &mut state.machine)?;
        match change {
            Change::MakeDirectory(mode) => machine
                .make_named(dir, name, FileType::Directory, mode & 0o1777 & !UMASK, b"")
                .map(drop),
            Change::Symlink(target) => {
                machine.make_named(dir, name, FileType::Symlink, 0o777, target).map(drop)
            }
            Change::LinkTo(from, old) => {
                let (id, parent) = (machine.find(from, old)?, machine.vacancy(dir, name)?);
                let is_linkable = machine.inodes[&id].file_type != FileType::Directory;
                is_linkable
                    .then(|| machine.name(vec![(parent, name.to_vec(), Some(id))]))
                    .ok_or(Errno::PERM)
            }
            Change::MoveFrom(from, old) => machine.rename((from, old), (dir, name), false),
            Change::ExchangeWith(from, old) => machine.rename((from, old), (dir, name), true),
            Change::Unlink => machine.remove(dir, name, false),
            Change::RemoveDirectory => machine.remove(dir, name, true),
            _ => machine.set_attribute(machine.find(dir, name)?, change),
        }
    }

    fn is_overlay(&self, _: Fd) -> Io<bool> {
        self.look().map(|state| state.is_overlay)
    }

    fn now(&self) -> u64 {
        self.state().machine.time()
    }

    fn now_exactly(&self) -> u64 {
        self.now()
    }

    fn process(&self) -> (u32, Vec<u8>) {
        (1, b"sim".to_vec())
    }

    fn user(&self) -> u32 {
        0
    }

    fn privileges(&self) -> Io<Privileges> {
        self.look().map(|_| Privileges {
            groups: vec![0],
            over_all_files: true,
            over_file_capabilities: true,
        })
    }

    fn boot(&self) -> Boot {
        let machine = &self.state().machine;
        Boot {
            id: if machine.kernel.hides_boot_id { 0 } else { machine.boot + 1 },
            time: machine.boot_time,
        }
    }

    fn random(&self) -> Io<u64> {
        Ok(self.look()?.rng.u64(..))
    }
}
