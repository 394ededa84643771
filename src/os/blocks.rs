//! Making a mapped file's blocks its own. A write through a mapping that needs a new block has no
//! way to fail on a full disk but SIGBUS.

use std::os::fd::BorrowedFd;

use rustix::fs::{self, FallocateFlags, IFlags};
use rustix::io::retry_on_intr;

use super::disk::{Errno, Io};

fn on_btrfs(file: BorrowedFd<'_>) -> Option<fs::StatFs> {
    fs::fstatfs(file).ok().filter(|disk| disk.f_type as u32 == libc::BTRFS_SUPER_MAGIC as u32)
}

pub(super) fn unshare(file: BorrowedFd<'_>, offset: u64, size_bytes: u64) -> Io<bool> {
    let flags = FallocateFlags::UNSHARE_RANGE | FallocateFlags::KEEP_SIZE;
    match retry_on_intr(|| fs::fallocate(file, flags, offset, size_bytes)) {
        // There even a write in place may then wait for space, inside its page fault.
        Err(Errno::OPNOTSUPP) if on_btrfs(file).is_some_and(|disk| disk.f_bavail == 0) => {
            Err(Errno::NOSPC)
        }
        Err(Errno::OPNOTSUPP | Errno::INVAL) => Ok(false),
        result => result.map(|()| true),
    }
}

/// Btrfs takes the flag only for an empty file, and says nothing of any other.
pub(super) fn write_in_place(file: BorrowedFd<'_>) -> Option<bool> {
    let flags = || fs::ioctl_getflags(file).unwrap_or(IFlags::NOCOW);
    on_btrfs(file).map(|_| {
        flags().contains(IFlags::NOCOW)
            || fs::ioctl_setflags(file, flags() | IFlags::NOCOW).is_err()
            || flags().contains(IFlags::NOCOW)
    })
}
