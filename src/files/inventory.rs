//! What a staged tree held when it was published, so that its rollback can tell another program's
//! work from its own. *Sifting* a tree that was taken back deletes what is as it was, and keeps the rest.
//! 1. The inventory is durable before the tree is published. A tree without one is kept whole.
//! 2. Any doubt counts as a change.
//! 3. Sifting may be cut short and done again.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicU32;
use std::time::Duration;
use std::vec::Vec;

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};
use zerocopy::{FromBytes, Immutable, IntoBytes, Unalign};

use super::kept::{self, Keeper};
use super::records::place::is_plain;
use super::root::Root;
use super::side_file::SideFile;
use super::walk::{Visit, open_up, walk};
use crate::os::disk::{Change, Errno, Fd, FileType, Open, Stat, if_there};
use crate::os::error::{Error, Result};
use crate::os::file::File;
use crate::os::memory;

/// After a tree's name in the hold: its inventory, and its own name once it has been taken back.
pub(crate) const LIST: &[u8] = b".list";
pub(crate) const UNDONE: &[u8] = b".undone";
/// The inodes that the transaction changed itself, after it had published a tree.
pub(crate) const TOUCHED: &[u8] = b"touched";
/// Stands for the path that a stage was to have.
pub(crate) const UNKNOWN_PATH: &[u8] = b"staged";

/// The coarsest clock that a file system has.
const LONGEST_TICK: Duration = Duration::from_secs(2);

/// The tree's path follows it, and then the entries, sorted.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Head {
    checksum: u64,
    /// The tree's inode number and birth time. With others, this is a copy of the root.
    top: [u64; 2],
    path_bytes: u64,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Entry {
    /// A hash of all that a copy keeps, and that undo restores.
    look: u64,
    inode: u64,
    /// 0 for a file with several names, since removing any of them changes it.
    changed: u64,
}

impl Entry {
    fn of(path: &[u8], stat: &Stat) -> Self {
        let Stat { mode, uid, gid, size_bytes, modified: (seconds, nanoseconds), .. } = *stat;
        if stat.file_type == FileType::Directory {
            return Self { look: xxh3_64(path), inode: stat.inode, changed: 0 };
        }
        let small = [stat.file_type as u32, mode, uid, gid, nanoseconds];
        let seed = xxh3_64_with_seed(small.as_bytes(), xxh3_64(path));
        let look = xxh3_64_with_seed([size_bytes, seconds as u64].as_bytes(), seed);
        Self { look, inode: stat.inode, changed: if stat.links > 1 { 0 } else { stat.changed } }
    }
}

fn failed(errno: Errno) -> Error {
    Error::io(errno, "listing what the tree holds")
}

/// Writes the inventory of a tree in the hold that is to become `path`. It is not yet synced.
pub(crate) fn take(root: &Root, (hold, name): (Fd, &[u8]), path: &[u8]) -> Result<()> {
    let (mut entries, mut newest) = (Vec::new(), 0);
    let walked = walk(root, (hold, name), |visit| {
        if visit.is_leaving {
            return Ok(false);
        }
        let stat = root.disk.stat(visit.dir, visit.name)?;
        memory::grow(&mut entries, 1).map_err(|_| Errno::NOMEM)?;
        entries.push(Entry::of(visit.path, &stat));
        newest = newest.max(stat.changed);
        Ok(stat.file_type == FileType::Directory)
    });
    match walked {
        // What this user cannot see, a rollback keeps.
        Ok(()) | Err(Errno::ACCESS) => entries.sort_unstable_by_key(|entry| entry.look),
        Err(errno) => return Err(failed(errno)),
    }
    let top = root.disk.stat(hold, name).map_err(failed)?;
    let file = write(root, (hold, name), path, [top.inode, top.born], &entries)?;
    // A change within the same tick of the file system's clock would not show.
    for _ in 0..LONGEST_TICK.as_millis() {
        let now = root.disk.stat(file.fd, b"").map_err(failed)?.changed;
        if !(now..now + LONGEST_TICK.as_nanos() as u64).contains(&newest) {
            break;
        }
        root.disk.sleep(&AtomicU32::new(0), 0, Duration::from_millis(1));
        root.disk.change(file.fd, b"", Change::Mode(0o600)).map_err(failed)?;
    }
    Ok(())
}

/// Says of a new directory in the hold that it is staged for `path`, and gives its birth time.
pub(crate) fn begin(root: &Root, (hold, name): (Fd, &[u8]), path: &[u8]) -> Result<u64> {
    let top = root.disk.stat(hold, name).map_err(failed)?;
    write(root, (hold, name), path, [top.inode, top.born], &[]).map(|_| top.born)
}

/// What is older than its tree was moved or linked in, and this may be its last name.
fn was_moved_in(stat: &Stat, top: &Stat) -> bool {
    stat.born < top.born && (stat.file_type == FileType::Directory || stat.links == 1)
}

/// If a name in the hold is that of a tree which was never published, keeps what was moved into it.
pub(crate) fn rescue(root: &Root, xid: u64, (hold, name): (Fd, &[u8])) -> Result<()> {
    let file = SideFile::at(root, hold, &[name, LIST].concat()).open(Open::Read);
    let bytes = file.and_then(|file| file.read_all()).map_err(failed)?;
    let top = root.disk.stat(hold, name).map_err(failed)?;
    let path = match Inventory::parse(&bytes) {
        Some(inventory) if inventory.top != [top.inode, top.born] => return Ok(()),
        Some(inventory) => inventory.path,
        // Until it is published, a power cut may leave anything in it.
        None => UNKNOWN_PATH,
    };
    let (mut keeper, mut outcome) = (Keeper::new(root, xid), Ok(()));
    let walked = walk(root, (hold, name), |visit| {
        let stat = root.disk.stat(visit.dir, visit.name)?;
        if !visit.is_leaving && was_moved_in(&stat, &top) && outcome.is_ok() {
            let path = [path, visit.path].concat();
            let kept = keeper.keep((visit.dir, visit.name), &path, &[Vec::new()]);
            outcome = kept.and_then(|keeping| root.sync_directory(keeping.fd));
            return Ok(false);
        }
        let is_directory = stat.file_type == FileType::Directory;
        Ok(is_directory.then(|| open_up(root, visit, &stat)).is_some())
    });
    outcome.and(
        walked.or_else(|errno| if errno == Errno::ACCESS { Ok(()) } else { Err(failed(errno)) }),
    )
}

/// Writes the inventory of a directory that began empty.
pub(crate) fn write_empty(root: &Root, tree: (Fd, &[u8]), path: &[u8]) -> Result<File> {
    write(root, tree, path, [0; 2], &[])
}

fn write(
    root: &Root,
    (hold, name): (Fd, &[u8]),
    path: &[u8],
    top: [u64; 2],
    entries: &[Entry],
) -> Result<File> {
    let mut head = Head { checksum: 0, top, path_bytes: path.len() as u64 };
    head.checksum = checksum(&head, path, entries.as_bytes());
    SideFile::at(root, hold, &[name, LIST].concat()).write(&[
        head.as_bytes(),
        path,
        entries.as_bytes(),
    ])
}

fn checksum(head: &Head, path: &[u8], entries: &[u8]) -> u64 {
    xxh3_64_with_seed(entries, xxh3_64_with_seed(path, xxh3_64(&head.as_bytes()[8..])))
}

struct Inventory<'b> {
    top: [u64; 2],
    path: &'b [u8],
    entries: &'b [Unalign<Entry>],
}

impl<'b> Inventory<'b> {
    fn parse(bytes: &'b [u8]) -> Option<Self> {
        let (head, rest) = Head::read_from_prefix(bytes).ok()?;
        let (path, entries) = rest.split_at_checked(head.path_bytes as usize)?;
        (head.checksum == checksum(&head, path, entries) && is_plain(path)).then_some(())?;
        Some(Self { top: head.top, path, entries: FromBytes::ref_from_bytes(entries).ok()? })
    }

    fn find(&self, look: u64) -> Option<Entry> {
        let at = self.entries.binary_search_by_key(&look, |entry| entry.get().look).ok()?;
        Some(self.entries[at].get())
    }
}

/// Sifts the trees with these names in a hold, and makes that durable.
pub(crate) fn sift_all(root: &Root, xid: u64, hold: Fd, trees: &[Vec<u8>]) -> Result<()> {
    let _turn = root.store.turn_to_sift()?;
    let touched = SideFile::at(root, hold, TOUCHED).read()?;
    let touched = touched.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
    let sifted = trees.iter().map(|tree| sift(root, xid, (hold, tree), &touched));
    sifted.fold(Ok(()), Result::and).and_then(|()| root.sync_directory(hold))
}

fn sift(root: &Root, xid: u64, (hold, name): (Fd, &[u8]), touched: &BTreeSet<u64>) -> Result<()> {
    let Some(top) = if_there(root.disk.stat(hold, name)).map_err(failed)? else { return Ok(()) };
    let list = [name.strip_suffix(UNDONE).unwrap_or(name), LIST].concat();
    let bytes = SideFile::at(root, hold, &list).read()?;
    let Some(inventory) = Inventory::parse(&bytes) else {
        return kept::keep_nameless(root, xid, hold, name).map_err(kept::failed);
    };
    let is_copy = inventory.top != [top.inode, top.born];
    let is_as_it_was = |visit: &Visit<'_>, stat: &Stat| {
        let now = Entry::of(visit.path, stat);
        inventory.find(now.look).filter(|_| is_copy || !was_moved_in(stat, &top)).is_some_and(
            |then| {
                let is_unchanged = [0, stat.changed].contains(&then.changed)
                    || top.born < root.store.writes().losses().of_anyone;
                is_copy || then.inode == now.inode && (is_unchanged || touched.contains(&now.inode))
            },
        )
    };
    let mut theirs: Vec<Vec<u8>> = Vec::new();
    let mut sort_out = |visit: &Visit<'_>| {
        if visit.is_leaving {
            let is_beneath = |path: &Vec<u8>| path.starts_with(&[visit.path, b"/"].concat());
            match root.disk.change(visit.dir, visit.name, Change::RemoveDirectory) {
                Err(Errno::NOTEMPTY | Errno::EXIST) if theirs.last().is_some_and(is_beneath) => {
                    return Ok(false);
                }
                // A program is still at work in it.
                Err(Errno::NOTEMPTY | Errno::EXIST) => {}
                removed => return removed.map(|()| false),
            }
        } else {
            let stat = root.disk.stat(visit.dir, visit.name)?;
            if visit.path.is_empty() || is_as_it_was(visit, &stat) {
                if stat.file_type != FileType::Directory {
                    return root.disk.change(visit.dir, visit.name, Change::Unlink).map(|()| false);
                }
                open_up(root, visit, &stat);
                return Ok(true);
            }
        }
        memory::grow(&mut theirs, 1).map_err(|_| Errno::NOMEM)?;
        theirs.push(visit.path.to_vec());
        Ok(false)
    };
    match walk(root, (hold, name), &mut sort_out) {
        // What this user may not delete is kept, as the directory that holds it.
        Ok(()) | Err(Errno::ACCESS | Errno::PERM | Errno::BUSY) if !theirs.is_empty() => root
            .sync_directory(Keeper::new(root, xid).keep((hold, name), inventory.path, &theirs)?.fd),
        walked => walked.map_err(|errno| Error::io(errno, "deleting a tree that was taken back")),
    }
}
