//! The keys of file records: names, inodes, and each transaction's share in a directory.
//!
//! A key is a 64-bit hash under the store's salt. Two things that collide would conflict or settle
//! together, which is safe. No key depends on a path, so renaming a directory changes none.

use smallvec::{SmallVec, smallvec};
use xxhash_rust::xxh3::xxh3_64_with_seed;
use zerocopy::IntoBytes;

use crate::files::pages::record::{Paged, Part};
use crate::files::records::inverse::Inverse;
use crate::files::root::Root;
use crate::os::disk::{FileType, Stat};
use crate::undo::Record;

/// Device numbers change between boots, so a key says only whether the device is the root's.
pub(crate) fn inode(root: &Root, stat: &Stat) -> u64 {
    // An overlay gives a directory a new birth time at the first change beneath it. The log's
    // stands in, so that a copy's directories do not take the keys of the original's.
    let born = if stat.file_type == FileType::Directory { root.born } else { stat.born };
    xxh3_64_with_seed([stat.inode, born, root.is_near(stat).into()].as_bytes(), root.store.salt())
}

pub(crate) fn name(directory: u64, name: &[u8]) -> u64 {
    xxh3_64_with_seed(name, directory)
}

/// Held by a transaction that has changed something beneath the directory, or a page of the file.
pub(crate) fn share(directory: u64, xid: u64) -> u64 {
    xxh3_64_with_seed(xid.as_bytes(), !directory)
}

/// No one owns it. Taking any share in the directory counts as taking this.
pub(crate) fn any_share(directory: u64) -> u64 {
    !directory
}

/// Held by a transaction that must see the file's guard lifted.
pub(crate) fn duty(file: u64, xid: u64) -> u64 {
    share(name(file, b"/guard"), xid)
}

/// Held by the record that replaces a file which the transaction itself had placed.
pub(crate) fn successor(file: u64) -> u64 {
    name(file, b"/successor")
}

/// The key of the file or directory that a record moved into place, if the transaction made it.
pub(crate) fn of_new(record: &Record<'_>, inverse: &Inverse<'_>) -> Option<u64> {
    let at = match inverse {
        Inverse::Exchange(..) if inverse.replaces_again() => 0,
        Inverse::Exchange(_, [placed, _], _) if placed.is_new => 1,
        Inverse::Move(_, moved) if moved.is_new => record.keys().len().checked_sub(1)?,
        _ => return None,
    };
    record.keys().get(at).copied()
}

/// The key that the record which replaced that file again would have.
pub(crate) fn of_successor(record: &Record<'_>, inverse: &Inverse<'_>) -> Option<u64> {
    inverse.placed().filter(|placed| !placed.is_directory)?;
    of_new(record, inverse).map(successor)
}

pub(crate) fn size(file: u64) -> u64 {
    name(file, b"/size")
}

pub(crate) fn page(file: u64, page_bytes: u64, number: u64) -> u64 {
    xxh3_64_with_seed([page_bytes, number].as_bytes(), file)
}

/// The keys of a paged file's record.
pub(crate) fn paged(paged: &Paged<'_>, xid: u64) -> SmallVec<[u64; 2]> {
    let file = paged.file_key;
    match paged.part {
        Part::Duty => smallvec![duty(file, xid)],
        Part::Share => smallvec![share(file, xid)],
        Part::Size { .. } => smallvec![size(file)],
        Part::Image(image) => {
            let own = page(file, paged.shape.page_bytes, image.number);
            [own].into_iter().chain(image.base_bytes.map(|_| size(file))).collect()
        }
    }
}

/// All that a transaction holds of a paged file as a whole, in the order to settle them.
pub(crate) fn stakes(file: u64, xid: u64) -> [u64; 2] {
    [share(file, xid), duty(file, xid)]
}
