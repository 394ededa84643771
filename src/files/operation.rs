//! The file operations, as values and as methods.

use std::path::Path;

use crate::store::{Result, Transaction};

/// One file operation of a batch. The method of [`Transaction`] with the same name describes it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Operation<'a> {
    Create { path: &'a Path, data: &'a [u8], mode: u32 },
    Replace { path: &'a Path, data: &'a [u8] },
    Write { path: &'a Path, offset: u64, data: &'a [u8] },
    Truncate { path: &'a Path, size_bytes: u64 },
    Chmod { path: &'a Path, mode: u32 },
    Chown { path: &'a Path, uid: Option<u32>, gid: Option<u32> },
    Rename { old: &'a Path, new: &'a Path },
    Unlink { path: &'a Path },
    Mkdir { path: &'a Path, mode: u32 },
    Rmdir { path: &'a Path },
    Symlink { target: &'a Path, path: &'a Path },
    Link { existing: &'a Path, path: &'a Path },
    Setxattr { path: &'a Path, name: &'a [u8], value: &'a [u8] },
    Removexattr { path: &'a Path, name: &'a [u8] },
}

impl<'a> Operation<'a> {
    /// The path that an error names, unless it is about the other one.
    pub(super) fn path(&self) -> &'a Path {
        match *self {
            Self::Create { path, .. }
            | Self::Replace { path, .. }
            | Self::Write { path, .. }
            | Self::Truncate { path, .. }
            | Self::Chmod { path, .. }
            | Self::Chown { path, .. }
            | Self::Rename { old: path, .. }
            | Self::Unlink { path }
            | Self::Mkdir { path, .. }
            | Self::Rmdir { path }
            | Self::Symlink { path, .. }
            | Self::Link { path, .. }
            | Self::Setxattr { path, .. }
            | Self::Removexattr { path, .. } => path,
        }
    }
}

/// File operations. The [module](crate::files) describes their paths and errors.
impl Transaction {
    /// Does the operations in order, sharing their syncs. If one fails, none has happened, and
    /// [`Error::operation`](crate::store::Error::operation) says which it was.
    pub fn apply(&mut self, operations: &[Operation<'_>]) -> Result<()> {
        super::forward::apply(&mut *self.writer()?, operations)
    }

    /// Makes a file that must not exist, with exactly this mode.
    pub fn create(&mut self, path: impl AsRef<Path>, data: &[u8], mode: u32) -> Result<()> {
        self.apply(&[Operation::Create { path: path.as_ref(), data, mode }])
    }

    /// Gives a file new contents in one step, as a new inode with the old one's mode, owner and
    /// extended attributes. A missing file is made, with mode 0666 less the umask.
    pub fn replace(&mut self, path: impl AsRef<Path>, data: &[u8]) -> Result<()> {
        self.apply(&[Operation::Replace { path: path.as_ref(), data }])
    }

    /// Writes all of `data` into an existing file.
    pub fn write(&mut self, path: impl AsRef<Path>, offset: u64, data: &[u8]) -> Result<()> {
        self.apply(&[Operation::Write { path: path.as_ref(), offset, data }])
    }

    /// Cuts a file short, or extends it with a hole.
    pub fn truncate(&mut self, path: impl AsRef<Path>, size_bytes: u64) -> Result<()> {
        self.apply(&[Operation::Truncate { path: path.as_ref(), size_bytes }])
    }

    /// Sets the permission bits.
    pub fn chmod(&mut self, path: impl AsRef<Path>, mode: u32) -> Result<()> {
        self.apply(&[Operation::Chmod { path: path.as_ref(), mode }])
    }

    /// Sets the user, the group, or both.
    pub fn chown(
        &mut self,
        path: impl AsRef<Path>,
        uid: Option<u32>,
        gid: Option<u32>,
    ) -> Result<()> {
        self.apply(&[Operation::Chown { path: path.as_ref(), uid, gid }])
    }

    /// Moves a name, and replaces what was at the new one.
    pub fn rename(&mut self, old: impl AsRef<Path>, new: impl AsRef<Path>) -> Result<()> {
        self.apply(&[Operation::Rename { old: old.as_ref(), new: new.as_ref() }])
    }

    /// Removes a name that is not a directory's.
    pub fn unlink(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.apply(&[Operation::Unlink { path: path.as_ref() }])
    }

    /// Makes a directory, with this mode less the umask.
    pub fn mkdir(&mut self, path: impl AsRef<Path>, mode: u32) -> Result<()> {
        self.apply(&[Operation::Mkdir { path: path.as_ref(), mode }])
    }

    /// Removes an empty directory.
    pub fn rmdir(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.apply(&[Operation::Rmdir { path: path.as_ref() }])
    }

    /// Makes a symbolic link. It may point anywhere, but is followed only within the root.
    pub fn symlink(&mut self, target: impl AsRef<Path>, path: impl AsRef<Path>) -> Result<()> {
        self.apply(&[Operation::Symlink { target: target.as_ref(), path: path.as_ref() }])
    }

    /// Gives a file another name. A symbolic link at `existing` is not followed.
    pub fn link(&mut self, existing: impl AsRef<Path>, path: impl AsRef<Path>) -> Result<()> {
        self.apply(&[Operation::Link { existing: existing.as_ref(), path: path.as_ref() }])
    }

    /// Sets an extended attribute.
    pub fn setxattr(&mut self, path: impl AsRef<Path>, name: &[u8], value: &[u8]) -> Result<()> {
        self.apply(&[Operation::Setxattr { path: path.as_ref(), name, value }])
    }

    /// Removes an extended attribute.
    pub fn removexattr(&mut self, path: impl AsRef<Path>, name: &[u8]) -> Result<()> {
        self.apply(&[Operation::Removexattr { path: path.as_ref(), name }])
    }
}
