//! The one seam through which the store and its file operations reach the machine, so that a
//! simulator can fail, tear and reorder everything.
//!
//! Where a call takes `dir` and `name`, the name is one component, a symbolic link there is never
//! followed, and an empty name means the descriptor itself. Only `open` is given `..`.

#![allow(missing_docs)]

use std::ptr::NonNull;
use std::sync::atomic::AtomicU32;
use std::time::Duration;
use std::vec::Vec;

pub use rustix::io::Errno;

pub type Fd = i32;
pub type Io<T> = Result<T, Errno>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Open {
    /// A directory, to look names up in. Needs no read permission.
    Lookup,
    /// A file or a directory, to read, list or sync.
    Read,
    Write,
    ReadWrite,
    /// The same, for a file of this user's. Reading it leaves its access time, and so its inode, alone.
    Unseen,
    /// Read and write, made with mode 0600 if it is missing.
    Create,
    /// A new file with no name, in the directory named, with this mode before the umask.
    Unnamed(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// A file's bytes and size.
    Data,
    /// Also its other attributes, or a directory's entries.
    Inode,
    /// Everything on its file system.
    FileSystem,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lock {
    Try,
    Release,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileType {
    Regular,
    Directory,
    Symlink,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stat {
    pub file_type: FileType,
    /// The permission bits, with setuid, setgid and sticky.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub size_bytes: u64,
    /// Seconds and nanoseconds.
    pub modified: (i64, u32),
    /// The time of any last change, in nanoseconds.
    pub changed: u64,
    pub links: u32,
    pub allocated_bytes: u64,
    pub inode: u64,
    /// The birth time in nanoseconds, or 0 if the file system keeps none.
    pub born: u64,
    pub device: u64,
    /// 0 if the kernel will not say.
    pub mount: u64,
    /// No other mount has had that number since the boot. Linux promises it from 6.8.
    pub is_mount_unique: bool,
}

impl Stat {
    /// Most file systems count a directory's subdirectories among its links.
    pub(crate) fn may_have_subdirectories(&self) -> bool {
        self.file_type == FileType::Directory && self.links != 2
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Change<'a> {
    Mode(u32),
    /// User and group; `u32::MAX` leaves one as it is.
    Owner(u32, u32),
    Modified((i64, u32)),
    SetXattr(&'a [u8], &'a [u8]),
    RemoveXattr(&'a [u8]),
    /// With this mode before the umask.
    MakeDirectory(u32),
    Symlink(&'a [u8]),
    /// Makes the name a new link to that file.
    LinkTo(Fd, &'a [u8]),
    /// Moves that entry to the name, which must not exist.
    MoveFrom(Fd, &'a [u8]),
    ExchangeWith(Fd, &'a [u8]),
    Unlink,
    RemoveDirectory,
}

/// Who the process is, as far as undoing goes.
#[derive(Clone, Debug, Default)]
pub struct Privileges {
    /// The effective group and the supplementary ones.
    pub groups: Vec<u32>,
    /// May give any file any owner, mode and time.
    pub over_all_files: bool,
    pub over_file_capabilities: bool,
}

/// Two numbers that differ from one boot to the next. Either is 0 if it cannot be had.
#[derive(Clone, Copy, Debug, Default)]
pub struct Boot {
    pub id: u64,
    /// Stands in where `/proc` hides the id. It also changes when the clock is set.
    pub time: u64,
}

/// `None` in the place of `ENOENT`.
pub(crate) fn if_there<T>(result: Io<T>) -> Io<Option<T>> {
    match result {
        Err(Errno::NOENT) => Ok(None),
        result => result.map(Some),
    }
}

pub trait Disk: Send + Sync {
    /// Opens the root for lookups, and returns its absolute path with no links in it.
    fn open_root(&self, path: &[u8]) -> Io<(Fd, Vec<u8>)>;
    fn open(&self, dir: Fd, name: &[u8], how: Open) -> Io<Fd>;
    fn close(&self, fd: Fd);

    /// Short only at the end of the file.
    fn read(&self, fd: Fd, offset: u64, into: &mut [u8]) -> Io<usize>;
    /// Writes all, or fails having written any part.
    fn write(&self, fd: Fd, offset: u64, bytes: &[u8]) -> Io<()>;
    fn set_size(&self, fd: Fd, size_bytes: u64) -> Io<()>;
    /// Reserves blocks, and grows the file to hold them.
    fn allocate(&self, fd: Fd, offset: u64, size_bytes: u64) -> Io<()>;
    /// Gives a range blocks that no copy of the file shares. False if it knows of no such sharing.
    fn unshare(&self, _fd: Fd, _offset: u64, _size_bytes: u64) -> Io<bool> {
        Ok(false)
    }
    /// Asks that writes need no new blocks. False if that is granted only once the file is empty, and
    /// `None` on a file system that never copies on write unasked.
    fn write_in_place(&self, _fd: Fd) -> Option<bool> {
        None
    }
    /// Makes a hole, and keeps the size.
    fn punch(&self, fd: Fd, offset: u64, size_bytes: u64) -> Io<()>;
    /// The first stretch at or after `offset` that is not a hole.
    fn next_data(&self, fd: Fd, offset: u64) -> Io<Option<(u64, u64)>>;
    fn sync(&self, fd: Fd, reach: Reach) -> Io<()>;
    /// A hint, so that a later sync has less to wait for.
    fn start_writeback(&self, _fd: Fd) {}

    /// A shared, writable mapping, aligned to 64 bytes. It may reach beyond the end of the file.
    fn map(&self, fd: Fd, offset: u64, size_bytes: usize) -> Io<NonNull<u8>>;
    /// # Safety
    /// The range is one that `map` returned, and nothing refers to it any more.
    unsafe fn unmap(&self, base: NonNull<u8>, size_bytes: usize);

    /// Locks one byte, for this descriptor. `Try` says whether it could.
    fn lock(&self, fd: Fd, byte: u64, how: Lock) -> Io<bool>;
    /// Whether another descriptor has locked any of these bytes.
    fn is_locked(&self, fd: Fd, first_byte: u64, count: u64) -> Io<bool>;

    /// Sleeps while `word` is `seen`, for at most `limit`, and says how long it slept. It may
    /// return early. The word may be in memory that processes share.
    fn sleep(&self, word: &AtomicU32, seen: u32, limit: Duration) -> Duration;
    fn wake(&self, word: &AtomicU32, sleepers: u32);

    fn stat(&self, dir: Fd, name: &[u8]) -> Io<Stat>;
    /// Tells apart files that had the same inode number; 0 if the file system will not say.
    fn generation(&self, dir: Fd, name: &[u8]) -> u64;
    /// Calls `visit` with each name, until it returns false.
    fn list(&self, dir: Fd, name: &[u8], visit: &mut dyn FnMut(&[u8]) -> bool) -> Io<()>;
    /// The names in a directory, but for some or all of those that are no directory.
    fn subdirectories(&self, dir: Fd) -> Io<Vec<Vec<u8>>>;
    /// The path, from a directory, of some mount point beneath it.
    fn mount_beneath(&self, dir: Fd, name: &[u8]) -> Io<Option<Vec<u8>>>;
    fn read_link(&self, dir: Fd, name: &[u8]) -> Io<Vec<u8>>;
    /// One attribute's value, or with `None` all their names, each followed by a zero.
    fn xattr(&self, dir: Fd, name: &[u8], attribute: Option<&[u8]>) -> Io<Vec<u8>>;
    /// Fails unless this user may write there.
    fn check_writable(&self, dir: Fd, name: &[u8]) -> Io<()>;
    fn change(&self, dir: Fd, name: &[u8], change: Change<'_>) -> Io<()>;
    /// Whether the first change of a file may copy it to another layer, with a new birth time.
    fn is_overlay(&self, fd: Fd) -> Io<bool>;

    /// Nanoseconds since 1970, to a tick.
    fn now(&self) -> u64;
    /// The same, and no earlier than any time that a file has just been given.
    fn now_exactly(&self) -> u64;
    /// This process's id, and its name as `ps` shows it.
    fn process(&self) -> (u32, Vec<u8>);
    fn user(&self) -> u32;
    fn privileges(&self) -> Io<Privileges>;
    fn boot(&self) -> Boot;
    fn random(&self) -> Io<u64>;
}
