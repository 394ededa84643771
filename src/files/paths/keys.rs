//! The keys of file records: names, inodes, and each transaction's share in a directory.
//!
//! A key is a 64-bit hash under the store's salt. Two things that collide would conflict or settle
//! together, which is safe. No key depends on a path, so renaming a directory changes none.

use xxhash_rust::xxh3::xxh3_64_with_seed;
use zerocopy::IntoBytes;

use crate::files::root::Root;
use crate::os::disk::{FileType, Stat};

/// Device numbers change between boots, so a key says only whether the device is the root's.
pub(in crate::files) fn inode(root: &Root, stat: &Stat) -> u64 {
    // An overlay gives a directory a new birth time at the first change beneath it. The log's
    // stands in, so that a copy's directories do not take the keys of the original's.
    let born = if stat.file_type == FileType::Directory { root.born } else { stat.born };
    xxh3_64_with_seed([stat.inode, born, root.is_near(stat).into()].as_bytes(), root.store.salt())
}

pub(in crate::files) fn name(directory: u64, name: &[u8]) -> u64 {
    xxh3_64_with_seed(name, directory)
}

/// Held by a transaction that has changed something beneath the directory.
pub(in crate::files) fn share(directory: u64, xid: u64) -> u64 {
    xxh3_64_with_seed(xid.as_bytes(), !directory)
}

/// No one owns it. Taking any share in the directory counts as taking this.
pub(in crate::files) fn any_share(directory: u64) -> u64 {
    !directory
}
