//! How a record names a file: by where it was, and by which one it is.

use crate::os::disk::{Disk, Fd, FileType, Stat};
use crate::os::error::DIRECTORY;

/// Which file this is. The number alone is not enough: file systems reuse them at once.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Identity {
    inode: u64,
    born: u64,
    generation: u64,
    pub is_directory: bool,
    /// The transaction made it.
    pub is_new: bool,
    /// It is a tree that was staged, and has an inventory.
    pub is_staged: bool,
}

impl Identity {
    pub fn of(disk: &dyn Disk, dir: Fd, name: &[u8], stat: &Stat) -> Self {
        let (generation, is_directory) =
            (disk.generation(dir, name), stat.file_type == FileType::Directory);
        Self { inode: stat.inode, born: stat.born, generation, is_directory, ..Self::default() }
    }

    pub fn is(&self, other: &Self) -> bool {
        let unknown = self.generation == 0 || other.generation == 0;
        (self.inode, self.born) == (other.inode, other.born)
            && (unknown || self.generation == other.generation)
    }

    pub fn may_be(&self, stat: &Stat) -> bool {
        (self.inode, self.born) == (stat.inode, stat.born)
    }

    pub fn numbers(&self) -> [u64; 3] {
        [self.inode, self.born, self.generation]
    }

    pub fn with_numbers(self, [inode, born, generation]: [u64; 3]) -> Self {
        Self { inode, born, generation, ..self }
    }
}

/// A directory entry, by its path from the root at the time, with no links in it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place<'a> {
    pub parent_inode: u64,
    pub path: &'a [u8],
}

impl<'a> Place<'a> {
    /// The directory's path, empty for the root, and the name.
    pub fn split(&self) -> (&'a [u8], &'a [u8]) {
        match self.path.iter().rposition(|&byte| byte == b'/') {
            Some(slash) => (&self.path[..slash], &self.path[slash + 1..]),
            None => (b"", self.path),
        }
    }

    pub fn is_in_hold(&self) -> bool {
        self.path.strip_prefix(DIRECTORY.as_bytes()).is_some_and(|rest| rest.starts_with(b"/"))
    }

    /// An empty `top` is the root.
    pub fn is_at_or_beneath(&self, top: &[u8]) -> bool {
        top.is_empty() || matches!(self.path.strip_prefix(top), Some([] | [b'/', ..]))
    }
}

/// Whether a path that was read back is only names, and so cannot lead outside the root.
pub(crate) fn is_plain(path: &[u8]) -> bool {
    path.split(|&byte| byte == b'/').all(|name| !matches!(name, b"" | b"." | b".."))
}
