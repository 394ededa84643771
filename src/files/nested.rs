//! Refusing to remove a tree that holds another store, whose pending undo would go with it.

use super::paths::directories::refuse_root;
use super::paths::resolve::Found;
use super::root::Root;
use super::walk::walk_directories;
use crate::os::disk::{Errno, FileType};
use crate::os::error::{DIRECTORY, Error, Result};

pub(crate) fn refuse_beneath(root: &Root, tree: &Found) -> Result<()> {
    let mut refusal = Ok(());
    let walked = walk_directories(root, (tree.parent.fd, tree.name()), |visit| {
        if visit.is_leaving || refusal.is_err() {
            return Ok(false);
        }
        if visit.name == DIRECTORY.as_bytes() && !visit.path.is_empty() {
            let above = &visit.path[..visit.path.len() - visit.name.len() - 1];
            refusal = refuse_root(root, visit.dir, &[&tree.path, above].concat());
        }
        // Most file systems count a directory's subdirectories among its links.
        let stat = root.disk.stat(visit.dir, visit.name)?;
        Ok(stat.file_type == FileType::Directory && stat.links != 2)
    });
    refusal?;
    match walked {
        Ok(()) | Err(Errno::ACCESS) => Ok(()),
        Err(errno) => Err(Error::io(errno, "looking for another store in the tree")),
    }
}
