//! The file operations, as values and as methods.

use std::path::Path;

/// As the mode of a new file: what `open` would give it, which is 0666 less the umask, or what the
/// directory's default ACL says.
pub const DEFAULT_MODE: u32 = u32::MAX;

/// One file operation of a batch. The method of [`Transaction`](crate::store::Transaction) with the same name describes it.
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
    Lock { path: &'a Path },
    Rmtree { path: &'a Path },
    Publish { staged: &'a Path },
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
            | Self::Removexattr { path, .. }
            | Self::Rmtree { path }
            | Self::Publish { staged: path }
            | Self::Lock { path } => path,
        }
    }

    pub(super) fn data_bytes(&self) -> usize {
        match self {
            Self::Create { data, .. } | Self::Replace { data, .. } | Self::Write { data, .. } => {
                data.len()
            }
            _ => 0,
        }
    }
}
