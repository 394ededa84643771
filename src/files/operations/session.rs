//! What a transaction keeps from one file operation to the next.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::vec::Vec;

use crate::files::hold::{Held, Hold};
use crate::files::nested::Unsearched;
use crate::files::paths::directories::Directories;
use crate::files::paths::resolve::Found;
use crate::files::records::payload::ANYONES;
use crate::files::root::Root;
use crate::files::unsynced::Unsynced;
use crate::os::error::{DIRECTORY, Result};

/// A directory or a file in the hold that another program is filling.
pub(crate) struct Staging {
    pub held: Held,
    /// The path that it is to have, from the root.
    pub target: Vec<u8>,
    pub is_directory: bool,
    pub born: u64,
    /// The mode that lets it be filled, and the old one's, which it gets unless another is chosen.
    pub modes: Option<(u32, u32)>,
    /// A mode that can be set only after the move.
    pub last_mode: Option<u32>,
}

/// The staged trees that have been published. One that is taken back must be forgotten, since
/// the next new directory may get its inode, and so its key.
#[derive(Default)]
pub(crate) struct Published {
    pub keys: BTreeSet<u64>,
    /// Each key with the position of its last record, oldest first.
    in_order: Vec<(u64, u64)>,
}

impl Published {
    /// Until it is [`logged`](Self::logged), any rollback forgets it.
    pub fn add(&mut self, key: u64) {
        self.keys.insert(key);
        self.in_order.push((key, u64::MAX));
    }

    pub fn logged(&mut self, position: u64) {
        if let Some((_, last)) = self.in_order.last_mut() {
            *last = position;
        }
    }

    pub fn forget_from(&mut self, position: u64) {
        while let Some((key, _)) = self.in_order.pop_if(|(_, last)| *last >= position) {
            self.keys.remove(&key);
        }
    }
}

#[derive(Default)]
pub(crate) struct Session {
    pub directories: Directories,
    pub unsynced: Unsynced,
    pub hold: Hold,
    /// By absolute path.
    pub staged: BTreeMap<PathBuf, Staging>,
    pub published: Published,
    pub unsearched: Unsearched,
    /// The keys of the new files that are the transaction's whoever writes to them, once it asks.
    pub own_files: Option<BTreeSet<u64>>,
    /// Where the batch's last operation made a directory. It has a share in all above that.
    pub last_made: Option<Found>,
    scratch_names: u64,
}

impl Session {
    pub fn new_held(&mut self, root: &Root, xid: u64) -> Result<Held> {
        self.hold.new_name(root, xid, &mut self.directories, &mut self.unsynced)
    }

    pub fn new_held_tree(&mut self, root: &Root, xid: u64) -> Result<Held> {
        self.hold.skip_loose_names();
        self.new_held(root, xid)
    }

    /// For the record that places a new file, what will show that another program has written to it.
    pub fn evidence_for(&mut self, key: u64, evidence: u32) -> u32 {
        self.own_files.as_mut().map_or(evidence, |own| (own.insert(key), ANYONES).1)
    }

    pub fn is_in_published_tree(&self, found: &Found) -> bool {
        found.ancestors.iter().any(|(key, _)| self.published.keys.contains(key))
    }

    pub fn new_scratch_name(&mut self, xid: u64) -> std::string::String {
        self.scratch_names += 1;
        std::format!("{DIRECTORY}-{xid}-{}", self.scratch_names)
    }
}
