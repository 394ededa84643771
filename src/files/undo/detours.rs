//! Undoing a record before the newer ones that rest on it, so that one path is right in constant time.
//!
//! A new directory goes to the hold whole, and the records beneath it are undone there. A file that
//! was replaced again and again gets its original back at once, which voids the replacements between.
//! 1. A detour is written down, durably, before it is taken.
//! 2. Only an aborted chain has any, so the record of each stays readable while it matters.

use std::format;
use std::vec::Vec;

use xxhash_rust::xxh3::xxh3_64;
use zerocopy::{FromBytes, IntoBytes};

use crate::files::hold;
use crate::files::inventory::{self, UNDONE};
use crate::files::paths::directories::{Directories, Redirect};
use crate::files::records::inverse::{Identity, Inverse, Place};
use crate::files::records::payload;
use crate::files::root::Root;
use crate::files::side_file::SideFile;
use crate::os::disk::{Change, Errno, Fd, Io, Stat, if_there};
use crate::os::error::{Error, Result};

const NAME: &[u8] = b"detours";
/// Each costs every later settle of the chain a record read.
const MOST: usize = 64;

/// The record's position, the identity of the last replacement, and a checksum.
type Entry = [u64; 5];

struct Detour {
    position: u64,
    parent_inode: u64,
    path: Vec<u8>,
    way: Way,
}

enum Way {
    /// Where the directory is, once it has left its place.
    Directory(Option<Vec<u8>>),
    /// The file that was at the place.
    File([u64; 3]),
}

#[derive(Default)]
pub(crate) struct Detours {
    /// Newest first.
    taken: Vec<Detour>,
    /// As they are in the file.
    entries: Vec<Entry>,
}

fn failed(errno: Errno) -> Error {
    Error::io(errno, "keeping track of a detour")
}

/// The name in the hold of a directory that `mkdir` made.
fn name_of_made(position: u64) -> Vec<u8> {
    format!("made-{position}").into_bytes()
}

impl Detours {
    /// Those of a chain with this head.
    pub fn load(root: &Root, xid: u64, head: u64) -> Result<Self> {
        let hold = if_there(hold::directory(root, xid)).map_err(failed)?;
        let Some(hold) = hold else { return Ok(Self::default()) };
        let bytes = SideFile::at(root, hold.fd, NAME).read_durably()?;
        let (mut detours, mut buffer) = (Self::default(), Vec::new());
        for entry in bytes.chunks(size_of::<Entry>()).take(MOST).flat_map(Entry::read_from_bytes) {
            detours.entries.push(entry);
            let [position, inode, born, generation, checksum] = entry;
            if checksum != xxh3_64(entry[..4].as_bytes()) || position > head {
                continue;
            }
            buffer.clear();
            let inverse = payload::decode(&root.store.reader(xid).read(position, &mut buffer)?)?;
            let &[_, Place { parent_inode, path }] = inverse.places() else { continue };
            let way = match inverse.is_about_directory() {
                true => Way::Directory(whereabouts(root, xid, position, &inverse).map_err(failed)?),
                false => Way::File([inode, born, generation]),
            };
            detours.taken.push(Detour { position, parent_inode, path: path.to_vec(), way });
        }
        detours.taken.sort_by_key(|detour| !detour.position);
        Ok(detours)
    }

    pub fn is_empty(&self) -> bool {
        self.taken.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.entries.len() >= MOST
    }

    /// Where the directories that a record's paths go through are now.
    pub fn redirects(&self, position: u64) -> Vec<Redirect> {
        let older = self.taken.iter().filter(|detour| detour.position < position);
        let redirect = |detour: &Detour| match &detour.way {
            Way::Directory(Some(now)) => {
                Some(Redirect { was: detour.path.clone(), now: now.clone() })
            }
            _ => None,
        };
        older.filter_map(redirect).collect()
    }

    /// The file that stands in for the one which this record placed.
    pub fn last_replacement(&self, position: u64) -> Option<[u64; 3]> {
        self.taken.iter().find_map(|detour| match detour.way {
            Way::File(numbers) if detour.position == position => Some(numbers),
            _ => None,
        })
    }

    /// Whether an older record's undo does this one's work too.
    pub fn voids(&self, position: u64, inverse: &Inverse<'_>) -> bool {
        let is_voided_by = |detour: &Detour| {
            let Place { parent_inode, path } = inverse.places()[1];
            matches!(detour.way, Way::File(_))
                && detour.position < position
                && (detour.parent_inode, &*detour.path) == (parent_inode, path)
        };
        inverse.replaces_again() && self.taken.iter().any(is_voided_by)
    }

    /// Writes one down. Load them again once it has been taken. The transaction may never have synced
    /// the arrival of a file's last replacement, so that comes with its directory.
    pub fn add(
        mut self,
        root: &Root,
        xid: u64,
        position: u64,
        last: Option<(Identity, Fd)>,
    ) -> Result<()> {
        let hold = hold::make_directory(root, xid).map_err(failed)?;
        let (last, directory) = last.unzip();
        let [inode, born, generation] = last.unwrap_or_default().numbers();
        let mut entry: Entry = [position, inode, born, generation, 0];
        entry[4] = xxh3_64(entry[..4].as_bytes());
        self.entries.push(entry);
        SideFile::at(root, hold.fd, NAME).write_durably_after(&[self.entries.as_bytes()], directory)
    }

    /// Writes down the detour of a directory that `mkdir` made, and moves it to the hold.
    pub fn take_made(
        self,
        root: &Root,
        (xid, position): (u64, u64),
        parent: Fd,
        place: &Place<'_>,
    ) -> Result<()> {
        let (hold, name) =
            (hold::make_directory(root, xid).map_err(failed)?, name_of_made(position));
        root.sync(inventory::write_empty(root, (hold.fd, &name), place.path)?.fd)?;
        self.add(root, xid, position, None)?;
        let moved = Change::MoveFrom(parent, place.split().1);
        root.disk.change(hold.fd, &[&name, UNDONE].concat(), moved).map_err(failed)
    }
}

/// The path of the directory that a record placed, if that is in the hold again.
fn whereabouts(root: &Root, xid: u64, position: u64, inverse: &Inverse<'_>) -> Io<Option<Vec<u8>>> {
    let mut directories = Directories::default();
    let mut stat_of = |path: &[u8]| match directories.stat(root, path) {
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
        stat => stat.map(Some),
    };
    let held = match inverse.litter() {
        Some(held) => held.path.to_vec(),
        None => hold::path_in_directory(xid, &name_of_made(position)),
    };
    let undone = [&held, UNDONE].concat();
    if stat_of(&undone)?.is_some() {
        return Ok(Some(undone));
    }
    // A crash may have come between the swap back and the renaming.
    let is_back = match (stat_of(&held)?, inverse) {
        (None, _) => false,
        (Some(stat), Inverse::Exchange(_, [placed, _], _)) if placed.may_be(&stat) => true,
        (Some(stat), Inverse::Exchange([_, place], [_, displaced], likeness)) => {
            let is_more_like =
                |there: Stat| likeness.resemblance(&there) > likeness.resemblance(&stat);
            !displaced.may_be(&stat) && stat_of(place.path)?.is_some_and(is_more_like)
        }
        (Some(_), _) => true,
    };
    Ok(is_back.then_some(held))
}
