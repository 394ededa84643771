//! What a transaction keeps from one file operation to the next.

use crate::files::hold::{Held, Hold};
use crate::files::paths::directories::Directories;
use crate::files::root::Root;
use crate::files::unsynced::Unsynced;
use crate::os::error::{DIRECTORY, Result};

#[derive(Default)]
pub(crate) struct Session {
    pub directories: Directories,
    pub unsynced: Unsynced,
    pub hold: Hold,
    scratch_names: u64,
}

impl Session {
    pub fn new_held(&mut self, root: &Root, xid: u64) -> Result<Held> {
        self.hold.new_name(root, xid, &mut self.directories, &mut self.unsynced)
    }

    pub fn new_scratch_name(&mut self, xid: u64) -> std::string::String {
        self.scratch_names += 1;
        std::format!("{DIRECTORY}-{xid}-{}", self.scratch_names)
    }
}
