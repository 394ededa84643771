//! Giving up on inverses that fail. What they would have put back is kept in `.rescind`.

use std::format;
use std::string::String;
use std::vec::Vec;

use crate::files::hold;
use crate::files::paths::directories::Directories;
use crate::files::records::inverse::{Inverse, Value};
use crate::files::root::Root;
use crate::files::unsynced::Unsynced;
use crate::os::disk::{Errno, Io, Open, Stat};
use crate::os::error::{DIRECTORY, Error, Result};
use crate::os::file::File;
use crate::os::memory;
use crate::undo::Record;

pub(super) struct Abandoning<'a> {
    /// From the root. Empty for the root itself.
    top: &'a [u8],
    pub records: u64,
    /// Names in `.rescind`.
    pub kept: Vec<String>,
}

impl<'a> Abandoning<'a> {
    pub fn beneath(top: &'a [u8]) -> Self {
        Self { top, records: 0, kept: Vec::new() }
    }

    pub fn covers(&self, inverse: &Inverse<'_>) -> bool {
        let is_within =
            |rest: &[u8]| self.top.is_empty() || matches!(rest.first(), None | Some(b'/'));
        inverse
            .places()
            .iter()
            .any(|place| place.path.strip_prefix(self.top).is_some_and(is_within))
    }

    /// Fails, and gives up nothing, unless the original could be kept.
    pub fn give_up(
        &mut self,
        root: &Root,
        directories: &mut Directories,
        unsynced: &mut Unsynced,
        record: &Record<'_>,
        inverse: &Inverse<'_>,
    ) -> Result<()> {
        let (xid, failed) = (record.xid(), |errno| {
            Error::io(errno, "keeping the original").in_file(inverse.path())
        });
        memory::grow(&mut self.kept, 2)?;
        for place in inverse.places().iter().filter(|place| place.is_in_hold()) {
            match directories
                .reach(root, place)
                .and_then(|(hold, held)| hold::abandon(root, xid, hold.fd, held))
            {
                Err(Errno::NOENT) => {}
                moved => self.kept.push(moved.map_err(failed)?),
            }
        }
        if let Inverse::Value(Value { identity, contents, xattr, .. }) = inverse {
            // Older records come later, so each offset ends with its original bytes.
            let bytes = contents.map(|old| {
                (format!("abandoned-{xid}-inode-{}", identity.numbers()[0]), old.offset, old.bytes)
            });
            let value = xattr.and_then(|(_, value)| value);
            let value = value.map(|value| {
                (format!("abandoned-{xid}-attribute-{}", record.position()), 0, value)
            });
            for (name, offset, bytes) in
                bytes.into_iter().chain(value).filter(|part| !part.2.is_empty())
            {
                let stat = save(root, &name, offset, bytes).map_err(failed)?;
                unsynced.add(root, root.home.0, name.as_bytes(), &stat)?;
                self.kept.push(name);
            }
        }
        self.records += 1;
        unsynced
            .add_directory(root, &*directories.walk(root, DIRECTORY.as_bytes()).map_err(failed)?)
    }
}

fn save(root: &Root, name: &str, offset: u64, bytes: &[u8]) -> Io<Stat> {
    let file = File::open(&root.disk, root.home.0, name.as_bytes(), Open::Create)?;
    file.write(offset, bytes)?;
    root.disk.stat(file.fd, b"")
}
