//! The writes in place that undo has given up on.
//!
//! Such a write leaves the transaction's stamp on its file, and so hides whatever another program
//! wrote before it. The file's older records, perhaps under other names, cannot trust that stamp.

use std::collections::HashMap;

use zerocopy::{FromBytes, IntoBytes};

use crate::files::hold;
use crate::files::paths::directories::Directories;
use crate::files::root::Root;
use crate::files::side_file::SideFile;
use crate::files::unsynced::Unsynced;
use crate::os::disk::{Errno, if_there};
use crate::os::error::{Error, Result};
use crate::os::memory;
use crate::undo::Record;

const NAME: &[u8] = b"given-up";

/// The key of a file, and the position of the write's record.
type Entry = [u64; 2];

/// Each file's newest such record. They are read when they are first needed.
#[derive(Default)]
pub(super) struct GivenUp(Option<HashMap<u64, u64>>);

fn failed(errno: Errno) -> Error {
    Error::io(errno, "keeping track of an abandoned write")
}

impl GivenUp {
    pub fn any(&mut self, root: &Root, xid: u64) -> Result<bool> {
        Ok(!self.load(root, xid)?.is_empty())
    }

    /// Whether one of these keys has had a write given up that is newer than the record.
    pub fn follows(&mut self, root: &Root, record: &Record<'_>, keys: &[u64]) -> Result<bool> {
        let newest = self.load(root, record.xid())?;
        Ok(keys.iter().filter_map(|key| newest.get(key)).any(|&write| write > record.position()))
    }

    pub fn add(
        &mut self,
        root: &Root,
        write: &Record<'_>,
        directories: &mut Directories,
        unsynced: &mut Unsynced,
    ) -> Result<()> {
        let (xid, entry) = (write.xid(), [write.keys()[0], write.position()]);
        note(self.load(root, xid)?, entry)?;
        hold::make_directory(root, xid).map_err(failed)?;
        let hold = directories.walk(root, &hold::path_in_directory(xid, b"")).map_err(failed)?;
        SideFile::at(root, hold.fd, NAME).append(entry.as_bytes()).map_err(failed)?;
        unsynced.add(root, &hold, NAME, &root.disk.stat(hold.fd, NAME).map_err(failed)?)?;
        unsynced.add_directory(root, &hold).and_then(|()| unsynced.add_home(root))
    }

    fn load(&mut self, root: &Root, xid: u64) -> Result<&mut HashMap<u64, u64>> {
        if self.0.is_none() {
            let (hold, mut newest) = (if_there(hold::directory(root, xid)), HashMap::new());
            if let Some(hold) = hold.map_err(failed)? {
                let bytes = SideFile::at(root, hold.fd, NAME).read()?;
                let mut entries = bytes.chunks(size_of::<Entry>()).flat_map(Entry::read_from_bytes);
                entries.try_for_each(|entry| note(&mut newest, entry))?;
            }
            self.0 = Some(newest);
        }
        Ok(self.0.get_or_insert_default())
    }
}

fn note(newest: &mut HashMap<u64, u64>, [key, position]: Entry) -> Result<()> {
    memory::grow_map(newest, 1)?;
    newest.entry(key).and_modify(|known| *known = position.max(*known)).or_insert(position);
    Ok(())
}
