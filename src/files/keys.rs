//! The keys of file records: names, inodes, and each transaction's share in a directory.
//!
//! A key is a 64-bit hash under the store's salt. Two things that collide would conflict or settle
//! together, which is safe. No key depends on a path, so renaming a directory changes none.

use xxhash_rust::xxh3::xxh3_64_with_seed;
use zerocopy::IntoBytes;

use crate::store::disk::{FileType, Stat};
use crate::store::engine::Engine;

/// Device numbers change between boots, so a key says only whether the device is the root's.
pub(super) fn inode(engine: &Engine, stat: &Stat) -> u64 {
    // An overlay gives a directory a new birth time at the first change beneath it. The log's
    // stands in, so that a copy's directories do not take the keys of the original's.
    let born = if stat.file_type == FileType::Directory { engine.log_born } else { stat.born };
    xxh3_64_with_seed(
        [stat.inode, born, (stat.device == engine.device).into()].as_bytes(),
        engine.salt,
    )
}

pub(super) fn name(directory: u64, name: &[u8]) -> u64 {
    xxh3_64_with_seed(name, directory)
}

/// Held by a transaction that has changed something beneath the directory.
pub(super) fn share(directory: u64, xid: u64) -> u64 {
    xxh3_64_with_seed(xid.as_bytes(), !directory)
}
