//! The disk as root sees it in another user's store: with that user's rights and no more.
//!
//! The user can write any record, so undoing with root's rights would lend them those. Each call
//! that the kernel checks changes this one thread's credentials, and changes them back.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::time::Duration;
use std::vec::Vec;

use rustix::process::{Gid, Uid, getegid, geteuid, getgroups};
use rustix::thread::{
    CapabilitySet, CapabilitySets, capabilities, set_capabilities, set_thread_groups,
    set_thread_res_gid, set_thread_res_uid,
};

use super::disk::{Boot, Change, Disk, Fd, Io, Lock, Open, Privileges, Reach, Stat};

const NO_GROUP: u32 = 65534;
const SETGID: u32 = 0o2000;

pub(super) struct AsOwner {
    disk: Arc<dyn Disk>,
    user: Uid,
    group: Gid,
}

/// Root's credentials, which come back when this is dropped.
struct Former {
    group: Gid,
    groups: Vec<Gid>,
    capabilities: CapabilitySets,
}

impl Drop for Former {
    fn drop(&mut self) {
        // What fails here had failed to change, or leaves the thread with fewer rights.
        let _ = set_thread_res_uid(None, Uid::ROOT, None);
        let _ = set_capabilities(None, self.capabilities);
        let _ = set_thread_res_gid(None, self.group, None);
        let _ = set_thread_groups(&self.groups);
    }
}

impl AsOwner {
    /// The only group is that of the store's directory, unless the user may not be in it: `chown`
    /// leaves root's, and a parent hands its own down to anyone who can write there.
    pub fn new(disk: Arc<dyn Disk>, home: &Stat, root: &Stat) -> Self {
        let came_by_group = root.uid != home.uid && root.mode & 0o002 == 0;
        let is_member = home.gid != 0 && (home.mode & SETGID == 0 || came_by_group);
        let group = Gid::from_raw(if is_member { home.gid } else { NO_GROUP });
        Self { disk, user: Uid::from_raw(home.uid), group }
    }

    fn run<T>(&self, call: impl FnOnce(&dyn Disk) -> Io<T>) -> Io<T> {
        // A listing's visitor calls again, and a process may give root up while the store is open.
        if !geteuid().is_root() {
            return call(&*self.disk);
        }
        let former =
            Former { group: getegid(), groups: getgroups()?, capabilities: capabilities(None)? };
        set_thread_groups(&[])?;
        set_thread_res_gid(None, self.group, None)?;
        set_thread_res_uid(None, self.user, None)?;
        let effective = CapabilitySet::empty();
        set_capabilities(None, CapabilitySets { effective, ..former.capabilities })?;
        call(&*self.disk)
    }
}

macro_rules! as_owner {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        fn $name(&self, $($argument: $type),*) -> Io<$result> {
            self.run(|disk| disk.$name($($argument),*))
        }
    )*};
}

macro_rules! as_is {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        fn $name(&self, $($argument: $type),*) -> $result {
            self.disk.$name($($argument),*)
        }
    )*};
}

#[deny(clippy::missing_trait_methods)]
impl Disk for AsOwner {
    // A write is among them for the quota, the reserved blocks and the setuid bit.
    as_owner! {
        open_root(path: &[u8]) -> (Fd, Vec<u8>);
        open(dir: Fd, name: &[u8], how: Open) -> Fd;
        write(fd: Fd, offset: u64, bytes: &[u8]) -> ();
        set_size(fd: Fd, size_bytes: u64) -> ();
        allocate(fd: Fd, offset: u64, size_bytes: u64) -> ();
        unshare(fd: Fd, offset: u64, size_bytes: u64) -> bool;
        punch(fd: Fd, offset: u64, size_bytes: u64) -> ();
        stat(dir: Fd, name: &[u8]) -> Stat;
        list(dir: Fd, name: &[u8], visit: &mut dyn FnMut(&[u8]) -> bool) -> ();
        subdirectories(dir: Fd) -> Vec<Vec<u8>>;
        read_link(dir: Fd, name: &[u8]) -> Vec<u8>;
        xattr(dir: Fd, name: &[u8], attribute: Option<&[u8]>) -> Vec<u8>;
        check_writable(dir: Fd, name: &[u8]) -> ();
        change(dir: Fd, name: &[u8], change: Change<'_>) -> ();
        privileges() -> Privileges;
    }

    as_is! {
        close(fd: Fd) -> ();
        read(fd: Fd, offset: u64, into: &mut [u8]) -> Io<usize>;
        write_in_place(fd: Fd) -> Option<bool>;
        next_data(fd: Fd, offset: u64) -> Io<Option<(u64, u64)>>;
        sync(fd: Fd, reach: Reach) -> Io<()>;
        start_writeback(fd: Fd) -> ();
        map(fd: Fd, offset: u64, size_bytes: usize) -> Io<NonNull<u8>>;
        lock(fd: Fd, byte: u64, how: Lock) -> Io<bool>;
        is_locked(fd: Fd, first_byte: u64, count: u64) -> Io<bool>;
        sleep(word: &AtomicU32, seen: u32, limit: Duration) -> Duration;
        wake(word: &AtomicU32, sleepers: u32) -> ();
        generation(dir: Fd, name: &[u8]) -> u64;
        mount_beneath(dir: Fd, name: &[u8]) -> Io<Option<Vec<u8>>>;
        is_overlay(fd: Fd) -> Io<bool>;
        now() -> u64;
        now_exactly() -> u64;
        process() -> (u32, Vec<u8>);
        boot() -> Boot;
        random() -> Io<u64>;
    }

    unsafe fn unmap(&self, base: NonNull<u8>, size_bytes: usize) {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.disk.unmap(base, size_bytes) }
    }

    fn user(&self) -> u32 {
        self.user.as_raw()
    }
}
