//! Giving up on inverses that fail. What they would have put back is kept in `.rescind`.

use std::format;

use crate::files::kept::Keeper;
use crate::files::paths::directories::Directories;
use crate::files::records::inverse::{Inverse, Value};
use crate::files::root::Root;
use crate::files::unsynced::Unsynced;
use crate::os::disk::{Change, Errno, FileType, Io, Open, Stat};
use crate::os::error::{DIRECTORY, Error, Result};
use crate::os::file::File;
use crate::undo::Record;

/// Gives up for one transaction.
pub(crate) struct Abandoning<'a> {
    /// From the root. Empty for the root itself.
    top: &'a [u8],
    pub records: u64,
    pub keeper: Keeper<'a>,
}

impl<'a> Abandoning<'a> {
    pub fn beneath(root: &'a Root, xid: u64, top: &'a [u8]) -> Self {
        Self { top, records: 0, keeper: Keeper::new(root, xid) }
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
        let path = inverse.path();
        let failed = |errno| Error::io(errno, "keeping the original").in_file(path);
        for place in inverse.places().iter().filter(|place| place.is_in_hold()) {
            let found = directories.reach(root, place).and_then(|(hold, held)| {
                root.disk.stat(hold.fd, held).map(|stat| (hold, held, stat.file_type))
            });
            match found {
                Err(Errno::NOENT) => {}
                Err(errno) => return Err(failed(errno)),
                // Programs written for release 0.1 look for the file that they named in `.rescind`.
                Ok((hold, held, file_type))
                    if path == self.top && file_type != FileType::Directory =>
                {
                    let name =
                        self.keeper.name_for(&format!("{}", record.position()), path, false)?;
                    let moved = Change::MoveFrom(hold.fd, held);
                    root.disk.change(root.home.0, &name, moved).map_err(failed)?;
                }
                Ok((hold, held, _)) => {
                    let keeping = self.keeper.keep((hold.fd, held), path, &[std::vec![]])?;
                    unsynced.add_directory(root, &keeping)?;
                }
            }
        }
        if let Inverse::Value(Value { identity, contents, xattr, .. }) = inverse {
            // Older records come later, so each offset ends with its original bytes.
            let bytes = contents
                .map(|old| (format!("inode-{}", identity.numbers()[0]), old.offset, old.bytes));
            let value = xattr.and_then(|(_, value)| value);
            let value = value.map(|value| (format!("attribute-{}", record.position()), 0, value));
            for (what, offset, bytes) in
                bytes.into_iter().chain(value).filter(|part| !part.2.is_empty())
            {
                let name = self.keeper.name_for(&what, path, true)?;
                let stat = save(root, &name, offset, bytes).map_err(failed)?;
                unsynced.add(root, root.home.0, &name, &stat)?;
            }
        }
        self.records += 1;
        unsynced
            .add_directory(root, &*directories.walk(root, DIRECTORY.as_bytes()).map_err(failed)?)
    }
}

fn save(root: &Root, name: &[u8], offset: u64, bytes: &[u8]) -> Io<Stat> {
    let file = File::open(&root.disk, root.home.0, name, Open::Create)?;
    file.write(offset, bytes)?;
    root.disk.stat(file.fd, b"")
}
