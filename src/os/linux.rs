//! The real disk.

use std::ffi::{CString, OsStr};
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::ptr::{self, NonNull};
use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::time::{Duration, Instant};
use std::vec::Vec;
use std::{format, io, vec};

use rustix::fs::{self, AtFlags, FallocateFlags, Mode, OFlags, RenameFlags, SeekFrom, StatxFlags};
use rustix::io::retry_on_intr;
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::path::Arg;
use rustix::thread::{CapabilitySet, futex};
use rustix::time::{ClockId, clock_gettime};
use xxhash_rust::xxh3::xxh3_64;

use super::disk::{
    Boot, Change, Disk, Errno, Fd, FileType, Io, Lock, Open, Privileges, Reach, Stat,
};

pub(crate) struct Linux;

const MNT_ID_UNIQUE: u32 = 0x4000;

fn borrow<'a>(fd: Fd) -> BorrowedFd<'a> {
    // SAFETY: the store passes only descriptors that it holds open for the length of the call.
    unsafe { BorrowedFd::borrow_raw(fd) }
}

fn errno_of(error: io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::INVAL)
}

fn checked(result: impl Into<i64>) -> Io<()> {
    if result.into() < 0 { Err(errno_of(io::Error::last_os_error())) } else { Ok(()) }
}

fn at_flags(name: &[u8]) -> AtFlags {
    AtFlags::SYMLINK_NOFOLLOW | if name.is_empty() { AtFlags::EMPTY_PATH } else { AtFlags::empty() }
}

/// For the calls that take no directory descriptor. `/proc/self` goes with the first thread.
fn proc_path(dir: Fd, name: &[u8]) -> Vec<u8> {
    let separator: &[u8] = if name.is_empty() { b"" } else { b"/" };
    [format!("/proc/thread-self/fd/{dir}").as_bytes(), separator, name].concat()
}

fn byte_lock(fd: Fd, command: i32, kind: i32, first_byte: u64, count: u64) -> Io<i32> {
    let mut lock = libc::flock {
        l_type: kind as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: first_byte as i64,
        l_len: count as i64,
        l_pid: 0,
    };
    // SAFETY: these commands take a pointer to one `flock`.
    retry_on_intr(|| checked(unsafe { libc::fcntl(fd, command, &raw mut lock) }))?;
    Ok(lock.l_type.into())
}

fn set_mode(dir: Fd, name: &[u8], mode: u32) -> Io<()> {
    const FCHMODAT2: libc::c_long = 452;
    if name.is_empty() {
        return fs::fchmod(borrow(dir), Mode::from_raw_mode(mode));
    }
    // SAFETY: the name is a C string, and the call takes just these arguments.
    let changed = name.into_with_c_str(|name| unsafe {
        checked(libc::syscall(FCHMODAT2, dir, name.as_ptr(), mode, libc::AT_SYMLINK_NOFOLLOW))
    });
    if !matches!(changed, Err(Errno::NOSYS | Errno::PERM)) {
        return changed;
    }
    // Before Linux 6.6, or under a filter. The C library's own way needs `/proc/self`.
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let file = fs::openat(borrow(dir), name, flags, Mode::empty())?;
    match fs::FileType::from_raw_mode(fs::fstat(&file)?.st_mode) {
        fs::FileType::Symlink => Err(Errno::OPNOTSUPP),
        _ => fs::chmod(proc_path(file.as_raw_fd(), b""), Mode::from_raw_mode(mode)),
    }
}

/// The mount table writes a space or a backslash as a backslash and three octal digits.
fn unescaped(field: &[u8]) -> Vec<u8> {
    let mut parts = field.split(|&byte| byte == b'\\');
    let mut bytes = parts.next().unwrap_or_default().to_vec();
    for (digits, rest) in parts.filter_map(|part| part.split_at_checked(3)) {
        bytes.push(digits.iter().fold(0, |byte, digit| byte << 3 | digit & 7));
        bytes.extend(rest);
    }
    bytes
}

fn nanoseconds(time: fs::Timespec) -> u64 {
    (time.tv_sec as u64).wrapping_mul(1_000_000_000).wrapping_add(time.tv_nsec as u64)
}

fn entries(dir: Fd, name: &[u8]) -> Io<impl Iterator<Item = Io<fs::DirEntry>>> {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let name = if name.is_empty() { b"." } else { name };
    let is_dots = |entry: &fs::DirEntry| matches!(entry.file_name().to_bytes(), b"." | b"..");
    let all = fs::Dir::new(fs::openat(borrow(dir), name, flags, Mode::empty())?)?;
    Ok(all.filter(move |entry| !entry.as_ref().is_ok_and(is_dots)))
}

/// When the machine started, to the nanosecond. The coarse clocks tick together, so it is exact.
fn boot_time() -> u64 {
    loop {
        let [before, now, after] =
            [ClockId::MonotonicCoarse, ClockId::RealtimeCoarse, ClockId::MonotonicCoarse]
                .map(clock_gettime);
        if before == after {
            // A machine with no clock of its own starts at the same time on every boot: 0.
            return nanoseconds(now - before);
        }
    }
}

impl Disk for Linux {
    fn open_root(&self, path: &[u8]) -> Io<(Fd, Vec<u8>)> {
        let path = std::fs::canonicalize(OsStr::from_bytes(path)).map_err(errno_of)?;
        let root =
            fs::open(&path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        Ok((root.into_raw_fd(), path.into_os_string().into_vec()))
    }

    fn open(&self, dir: Fd, name: &[u8], how: Open) -> Io<Fd> {
        let (flags, mode) = match how {
            Open::Lookup => (OFlags::PATH | OFlags::DIRECTORY, 0),
            // Without NONBLOCK, a FIFO put in a file's place would hang the open.
            Open::Read => (OFlags::RDONLY | OFlags::NONBLOCK, 0),
            Open::Write => (OFlags::WRONLY | OFlags::NONBLOCK, 0),
            Open::ReadWrite => (OFlags::RDWR | OFlags::NONBLOCK, 0),
            Open::Unseen => (OFlags::RDWR | OFlags::NONBLOCK | OFlags::NOATIME, 0),
            Open::Create => (OFlags::RDWR | OFlags::CREATE, 0o600),
            Open::Unnamed(mode) => (OFlags::RDWR | OFlags::TMPFILE, mode),
        };
        let flags = flags | OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NOCTTY;
        let name = if name.is_empty() { b"." } else { name };
        retry_on_intr(|| fs::openat(borrow(dir), name, flags, Mode::from_raw_mode(mode)))
            .map(IntoRawFd::into_raw_fd)
    }

    fn close(&self, fd: Fd) {
        // SAFETY: the store closes each of its descriptors once.
        unsafe { rustix::io::close(fd) };
    }

    fn read(&self, fd: Fd, offset: u64, into: &mut [u8]) -> Io<usize> {
        let mut done = 0;
        while done < into.len() {
            match retry_on_intr(|| {
                rustix::io::pread(borrow(fd), &mut into[done..], offset + done as u64)
            })? {
                0 => break,
                count => done += count,
            }
        }
        Ok(done)
    }

    fn write(&self, fd: Fd, offset: u64, bytes: &[u8]) -> Io<()> {
        let mut done = 0;
        while done < bytes.len() {
            match retry_on_intr(|| {
                rustix::io::pwrite(borrow(fd), &bytes[done..], offset + done as u64)
            })? {
                0 => return Err(Errno::IO),
                count => done += count,
            }
        }
        Ok(())
    }

    fn set_size(&self, fd: Fd, size_bytes: u64) -> Io<()> {
        retry_on_intr(|| fs::ftruncate(borrow(fd), size_bytes))
    }

    fn allocate(&self, fd: Fd, offset: u64, size_bytes: u64) -> Io<()> {
        retry_on_intr(|| fs::fallocate(borrow(fd), FallocateFlags::empty(), offset, size_bytes))
    }

    fn unshare(&self, fd: Fd, offset: u64, size_bytes: u64) -> Io<bool> {
        super::blocks::unshare(borrow(fd), offset, size_bytes)
    }

    fn write_in_place(&self, fd: Fd) -> Option<bool> {
        super::blocks::write_in_place(borrow(fd))
    }

    fn punch(&self, fd: Fd, offset: u64, size_bytes: u64) -> Io<()> {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        retry_on_intr(|| fs::fallocate(borrow(fd), flags, offset, size_bytes))
    }

    fn next_data(&self, fd: Fd, offset: u64) -> Io<Option<(u64, u64)>> {
        match fs::seek(borrow(fd), SeekFrom::Data(offset)) {
            Ok(start) => Ok(Some((start, fs::seek(borrow(fd), SeekFrom::Hole(start))?))),
            Err(Errno::NXIO) => Ok(None),
            Err(errno) => Err(errno),
        }
    }

    fn sync(&self, fd: Fd, reach: Reach) -> Io<()> {
        match reach {
            Reach::Data => fs::fdatasync(borrow(fd)),
            Reach::Inode => fs::fsync(borrow(fd)),
            Reach::FileSystem => fs::syncfs(borrow(fd)),
        }
    }

    fn map(&self, fd: Fd, offset: u64, size_bytes: usize) -> Io<NonNull<u8>> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so no existing memory is affected.
        let base = unsafe {
            mm::mmap(ptr::null_mut(), size_bytes, access, MapFlags::SHARED, borrow(fd), offset)?
        };
        NonNull::new(base.cast()).ok_or(Errno::NOMEM)
    }

    unsafe fn unmap(&self, base: NonNull<u8>, size_bytes: usize) {
        // SAFETY: the caller vouches for the range, so the call cannot fail either.
        let _ = unsafe { mm::munmap(base.as_ptr().cast(), size_bytes) };
    }

    fn lock(&self, fd: Fd, byte: u64, how: Lock) -> Io<bool> {
        let kind = if how == Lock::Release { libc::F_UNLCK } else { libc::F_WRLCK };
        match byte_lock(fd, libc::F_OFD_SETLK, kind, byte, 1) {
            Err(Errno::AGAIN | Errno::ACCESS) => Ok(false),
            result => result.map(|_| true),
        }
    }

    fn start_writeback(&self, fd: Fd) {
        // SAFETY: it takes no pointer. A failed write is reported by the next sync.
        unsafe { libc::sync_file_range(fd, 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
    }

    fn is_locked(&self, fd: Fd, first_byte: u64, count: u64) -> Io<bool> {
        Ok(byte_lock(fd, libc::F_OFD_GETLK, libc::F_WRLCK, first_byte, count)? != libc::F_UNLCK)
    }

    fn sleep(&self, word: &AtomicU32, seen: u32, limit: Duration) -> Duration {
        let start = Instant::now();
        // Whatever ended the sleep, the caller looks again.
        let _ = futex::wait(word, futex::Flags::empty(), seen, limit.try_into().ok().as_ref());
        start.elapsed()
    }

    fn wake(&self, word: &AtomicU32, sleepers: u32) {
        let _ = futex::wake(word, futex::Flags::empty(), sleepers.min(i32::MAX as u32));
    }

    fn stat(&self, dir: Fd, name: &[u8]) -> Io<Stat> {
        // A kernel that has the never-reused mount number gives that one.
        let mount = StatxFlags::MNT_ID | StatxFlags::from_bits_retain(MNT_ID_UNIQUE);
        let wanted = StatxFlags::BASIC_STATS | StatxFlags::BTIME | mount;
        let found = fs::statx(borrow(dir), name, at_flags(name), wanted)?;
        let has_mount = StatxFlags::from_bits_retain(found.stx_mask).intersects(mount);
        let born = (found.stx_btime.tv_sec as u64).wrapping_mul(1_000_000_000);
        Ok(Stat {
            file_type: match fs::FileType::from_raw_mode(found.stx_mode.into()) {
                fs::FileType::RegularFile => FileType::Regular,
                fs::FileType::Directory => FileType::Directory,
                fs::FileType::Symlink => FileType::Symlink,
                _ => FileType::Other,
            },
            mode: u32::from(found.stx_mode) & 0o7777,
            uid: found.stx_uid,
            gid: found.stx_gid,
            size_bytes: found.stx_size,
            modified: (found.stx_mtime.tv_sec, found.stx_mtime.tv_nsec),
            changed: (found.stx_ctime.tv_sec as u64)
                .wrapping_mul(1_000_000_000)
                .wrapping_add(found.stx_ctime.tv_nsec.into()),
            links: found.stx_nlink,
            allocated_bytes: found.stx_blocks.saturating_mul(512),
            inode: found.stx_ino,
            born: born.wrapping_add(found.stx_btime.tv_nsec.into()),
            device: fs::makedev(found.stx_dev_major, found.stx_dev_minor),
            mount: if has_mount { found.stx_mnt_id + 1 } else { 0 },
            is_mount_unique: found.stx_mask & MNT_ID_UNIQUE != 0,
        })
    }

    fn generation(&self, dir: Fd, name: &[u8]) -> u64 {
        // A `struct file_handle`: its size, its type, and up to 128 bytes.
        let mut handle = [0u32; 34];
        handle[0] = 128;
        let (mut mount, flags) = (0i32, if name.is_empty() { libc::AT_EMPTY_PATH } else { 0 });
        let named = name.into_with_c_str(|name| {
            let (name, handle) = (name.as_ptr(), handle.as_mut_ptr());
            // SAFETY: the name is a C string, and the handle is as large as it says.
            checked(unsafe {
                libc::syscall(libc::SYS_name_to_handle_at, dir, name, handle, &raw mut mount, flags)
            })
        });
        named.map_or(0, |()| {
            xxh3_64(&zerocopy::IntoBytes::as_bytes(&handle)[..8 + handle[0] as usize])
        })
    }

    fn list(&self, dir: Fd, name: &[u8], visit: &mut dyn FnMut(&[u8]) -> bool) -> Io<()> {
        for entry in entries(dir, name)? {
            if !visit(entry?.file_name().to_bytes()) {
                break;
            }
        }
        Ok(())
    }

    fn subdirectories(&self, dir: Fd) -> Io<Vec<Vec<u8>>> {
        let may_be = |entry: &fs::DirEntry| {
            matches!(entry.file_type(), fs::FileType::Directory | fs::FileType::Unknown)
        };
        let found = entries(dir, b"")?.filter(|entry| entry.as_ref().map_or(true, may_be));
        found.map(|entry| Ok(entry?.file_name().to_bytes().to_vec())).collect()
    }

    fn mount_beneath(&self, dir: Fd, name: &[u8]) -> Io<Option<Vec<u8>>> {
        let parent = fs::readlink(proc_path(dir, b""), Vec::new())?.into_bytes();
        let top = [parent.strip_suffix(b"/").unwrap_or(&parent), b"/", name, b"/"].concat();
        let table = std::fs::read("/proc/thread-self/mountinfo").map_err(errno_of)?;
        let points = table
            .split(|&byte| byte == b'\n')
            .filter_map(|line| line.split(|&byte| byte == b' ').nth(4));
        Ok(points.map(unescaped).find_map(|point| Some(point.strip_prefix(&top[..])?.to_vec())))
    }

    fn read_link(&self, dir: Fd, name: &[u8]) -> Io<Vec<u8>> {
        fs::readlinkat(borrow(dir), name, Vec::new()).map(CString::into_bytes)
    }

    fn xattr(&self, dir: Fd, name: &[u8], attribute: Option<&[u8]>) -> Io<Vec<u8>> {
        let fetch = |into: &mut [u8]| match (name.is_empty(), attribute) {
            (true, Some(attribute)) => fs::fgetxattr(borrow(dir), attribute, into),
            (true, None) => fs::flistxattr(borrow(dir), into),
            (false, Some(attribute)) => fs::lgetxattr(proc_path(dir, name), attribute, into),
            (false, None) => fs::llistxattr(proc_path(dir, name), into),
        };
        let mut small = [0; 256];
        match fetch(&mut small) {
            Err(Errno::RANGE) => {
                // The kernel's limit for a value and for a list alike.
                let mut large = vec![0; 65_536];
                let size = fetch(&mut large)?;
                large.truncate(size);
                Ok(large)
            }
            size => Ok(small[..size?].to_vec()),
        }
    }

    fn check_writable(&self, dir: Fd, name: &[u8]) -> Io<()> {
        let name = if name.is_empty() { b"." } else { name };
        fs::accessat(borrow(dir), name, fs::Access::WRITE_OK, AtFlags::EACCESS)
    }

    fn change(&self, dir: Fd, name: &[u8], change: Change<'_>) -> Io<()> {
        let (at, no_flags) = (borrow(dir), fs::XattrFlags::empty());
        match change {
            Change::Mode(mode) => set_mode(dir, name, mode),
            Change::Owner(uid, gid) => {
                let uid = (uid != u32::MAX).then(|| fs::Uid::from_raw(uid));
                let gid = (gid != u32::MAX).then(|| fs::Gid::from_raw(gid));
                fs::chownat(at, name, uid, gid, at_flags(name))
            }
            Change::Modified((tv_sec, nanoseconds)) => {
                let times = fs::Timestamps {
                    last_access: fs::Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT },
                    last_modification: fs::Timespec { tv_sec, tv_nsec: nanoseconds.into() },
                };
                match name {
                    b"" => fs::futimens(at, &times),
                    _ => fs::utimensat(at, name, &times, at_flags(name)),
                }
            }
            Change::SetXattr(key, value) if name.is_empty() => {
                fs::fsetxattr(at, key, value, no_flags)
            }
            Change::SetXattr(key, value) => {
                fs::lsetxattr(proc_path(dir, name), key, value, no_flags)
            }
            Change::RemoveXattr(key) if name.is_empty() => fs::fremovexattr(at, key),
            Change::RemoveXattr(key) => fs::lremovexattr(proc_path(dir, name), key),
            Change::MakeDirectory(mode) => fs::mkdirat(at, name, Mode::from_raw_mode(mode)),
            Change::Symlink(target) => fs::symlinkat(target, at, name),
            Change::LinkTo(file, b"") => {
                fs::linkat(fs::CWD, proc_path(file, b""), at, name, AtFlags::SYMLINK_FOLLOW)
            }
            Change::LinkTo(from, old) => fs::linkat(borrow(from), old, at, name, AtFlags::empty()),
            Change::MoveFrom(from, old) => {
                fs::renameat_with(borrow(from), old, at, name, RenameFlags::NOREPLACE)
            }
            Change::ExchangeWith(from, old) => {
                fs::renameat_with(borrow(from), old, at, name, RenameFlags::EXCHANGE)
            }
            Change::Unlink => fs::unlinkat(at, name, AtFlags::empty()),
            Change::RemoveDirectory => fs::unlinkat(at, name, AtFlags::REMOVEDIR),
        }
    }

    fn is_overlay(&self, fd: Fd) -> Io<bool> {
        Ok(fs::fstatfs(borrow(fd))?.f_type == libc::OVERLAYFS_SUPER_MAGIC)
    }

    /// It makes no system call.
    fn now(&self) -> u64 {
        nanoseconds(clock_gettime(ClockId::RealtimeCoarse))
    }

    fn now_exactly(&self) -> u64 {
        nanoseconds(clock_gettime(ClockId::Realtime))
    }

    fn process(&self) -> (u32, Vec<u8>) {
        let mut name = std::fs::read("/proc/self/comm").unwrap_or_default();
        name.pop_if(|last| *last == b'\n');
        (std::process::id(), name)
    }

    fn user(&self) -> u32 {
        rustix::process::geteuid().as_raw()
    }

    fn privileges(&self) -> Io<Privileges> {
        let mut groups = rustix::process::getgroups()?;
        groups.push(rustix::process::getegid());
        let held = rustix::thread::capabilities(None)?.effective;
        Ok(Privileges {
            groups: groups.into_iter().map(fs::Gid::as_raw).collect(),
            over_all_files: held
                .contains(CapabilitySet::CHOWN | CapabilitySet::FOWNER | CapabilitySet::FSETID),
            over_file_capabilities: held.contains(CapabilitySet::SETFCAP),
        })
    }

    fn boot(&self) -> Boot {
        static ID: OnceLock<u64> = OnceLock::new();
        let read = || std::fs::read("/proc/sys/kernel/random/boot_id").ok();
        let id = ID.get().copied().or_else(|| read().map(|id| *ID.get_or_init(|| xxh3_64(&id))));
        Boot { id: id.unwrap_or(0), time: boot_time() }
    }

    fn random(&self) -> Io<u64> {
        let mut bytes = [0; 8];
        retry_on_intr(|| {
            rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())
        })?;
        Ok(u64::from_ne_bytes(bytes))
    }
}
