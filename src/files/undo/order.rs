//! Which records must be undone before which. Nothing else in undo decides that.
//!
//! A record waits for the newer pending records that rest on it, and [`ties`] names the keys under
//! which the index finds them. Those beneath a directory are found only by walking the chain, and
//! [`Waiting`] remembers the ones that a walk had to leave. Of two records that are not tied, or
//! once the newer is undone, [`footprint`] says whether they may share a sync.

use std::collections::HashMap;

use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_64;

use crate::files::paths::keys;
use crate::files::records::inverse::{Inverse, Place};
use crate::os::error::Result;
use crate::os::memory;
use crate::undo::Record;

/// How the records on some key rest on an older one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Tie {
    /// They change the whole of a file of which it changed a page, or the other way round.
    File,
    /// It has that key too.
    Key,
    /// The key is a share in a directory that it moved or changed. While that is pending at all,
    /// even from before, newer records may lie beneath the directory.
    Beneath,
    /// They replaced the file that it placed.
    Successor,
}

pub(super) fn ties(record: &Record<'_>, inverse: &Inverse<'_>) -> SmallVec<[(Tie, u64); 8]> {
    let (own, mut ties) = (record.keys().iter().copied(), SmallVec::new());
    let share = |key| keys::share(key, record.xid());
    let stakes = |key| keys::stakes(key, record.xid());
    match inverse.paged_file() {
        Some(file) => ties.push((Tie::File, file)),
        None if inverse.is_about_directory() => {}
        None => ties.extend(own.clone().flat_map(stakes).map(|stake| (Tie::File, stake))),
    }
    ties.extend(own.clone().map(|key| (Tie::Key, key)));
    if inverse.is_about_directory() {
        // Nothing beneath a directory is newer than its move to the hold.
        let (new, is_held) =
            (keys::of_new(record, inverse), inverse.places().iter().any(Place::is_in_hold));
        let in_place = own.filter(|&key| !is_held || Some(key) == new);
        ties.extend(in_place.map(|key| (Tie::Beneath, share(key))));
    }
    ties.extend(keys::of_successor(record, inverse).map(|key| (Tie::Successor, key)));
    ties
}

/// The keys and directories that an inverse touches. With each goes whether it must be durable
/// before another inverse touches the same, and the other way round.
pub(super) fn footprint(
    record: &Record<'_>,
    inverse: &Inverse<'_>,
    is_void: bool,
) -> SmallVec<[(u64, bool); 8]> {
    let needs_order = inverse.needs_order() && !is_void;
    let own = (record.keys().iter().copied().chain(inverse.paged_file()))
        .chain(directories_named(inverse))
        .chain(keys::of_successor(record, inverse));
    let above = directories_above(inverse).map(|key| (key, false));
    own.map(|key| (key, needs_order)).chain(above).collect()
}

/// Whether an inverse that writes in place does so to pages. The two kinds share no round, since
/// either would take the time that the other leaves for another program's if it had to run again.
pub(super) fn writes_pages(inverse: &Inverse<'_>) -> Option<bool> {
    let is_paged = inverse.paged_file().is_some();
    (is_paged || inverse.contents().is_some()).then_some(is_paged)
}

/// The directories that the records which a walk has left pending still need.
#[derive(Default)]
pub(super) struct Waiting {
    /// With each, whether such a record has yet to move or change it.
    directories: HashMap<u64, bool>,
    /// An earlier step of this pass left records, so any directory may be needed.
    is_unknown: bool,
}

impl Waiting {
    pub fn unknown() -> Self {
        Self { is_unknown: true, ..Self::default() }
    }

    pub fn add(&mut self, inverse: &Inverse<'_>) -> Result<()> {
        let above = directories_above(inverse).map(|directory| (directory, false));
        let named = directories_named(inverse).map(|directory| (directory, !inverse.is_share()));
        for (directory, is_astray) in above.chain(named) {
            memory::grow_map(&mut self.directories, 1)?;
            *self.directories.entry(directory).or_default() |= is_astray;
        }
        Ok(())
    }

    /// Whether the inverse would move or change a directory that is still needed.
    pub fn holds_up(&self, inverse: &Inverse<'_>) -> bool {
        directories_named(inverse)
            .any(|named| self.is_unknown || self.directories.contains_key(&named))
    }

    /// Whether a directory above the inverse may not be back yet. Its failure is then no sign of
    /// another program.
    pub fn is_early(&self, inverse: &Inverse<'_>) -> bool {
        let is_astray = |above| self.directories.get(&above) == Some(&true);
        self.is_unknown || directories_above(inverse).any(is_astray)
    }
}

/// A hash of the path of each directory above a record's places. A file is above its pages.
fn directories_above(inverse: &Inverse<'_>) -> impl Iterator<Item = u64> {
    let above = inverse.places().iter().filter(|place| !place.is_in_hold()).flat_map(|place| {
        let slashes = place.path.iter().enumerate().filter(|&(_, &byte)| byte == b'/');
        slashes.map(|(slash, _)| xxh3_64(&place.path[..slash]))
    });
    above.chain(inverse.paged_file().map(|_| xxh3_64(inverse.path())))
}

/// A hash of each path at which the record moves, changes or shares a directory.
fn directories_named(inverse: &Inverse<'_>) -> impl Iterator<Item = u64> {
    let shared = inverse.is_share().then(|| inverse.path());
    let changed = inverse.places().iter().filter(|_| inverse.is_about_directory());
    changed.map(|place| place.path).chain(shared).map(xxh3_64)
}
