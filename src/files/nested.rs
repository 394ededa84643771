//! Refusing to remove a tree that holds another store, whose pending undo would go with it.
//!
//! Removing a tree takes constant time, so only a small one is searched at once. A large one is
//! searched in the hold, before the transaction commits or prepares.

use std::collections::BTreeMap;
use std::vec::Vec;

use super::hold::Held;
use super::paths::directories::{Directories, refuse_root};
use super::paths::resolve::Found;
use super::root::Root;
use super::walk::walk_directories;
use crate::os::disk::{Errno, Fd, if_there};
use crate::os::error::{DIRECTORY, Error, Result};

/// In subdirectories, and in KB of the listings that name them.
const EFFORT_AT_ONCE: u64 = 64;

/// By its place in the hold, the inode and the old path of each tree that is still to be searched.
#[derive(Default)]
pub(crate) struct Unsearched(BTreeMap<Vec<u8>, (u64, Vec<u8>)>);

impl Unsearched {
    /// For an entry that is about to become `held`.
    pub fn search_or_add(&mut self, root: &Root, tree: &Found, held: &Held) -> Result<()> {
        let Some(stat) = tree.stat.filter(|it| it.may_have_subdirectories()) else { return Ok(()) };
        if !search(root, (tree.parent.fd, tree.name()), &tree.path, EFFORT_AT_ONCE)? {
            self.0.insert(held.path.clone(), (stat.inode, tree.path.clone()));
        }
        Ok(())
    }

    pub fn search_all(&self, root: &Root, directories: &mut Directories) -> Result<()> {
        for (held, (inode, path)) in &self.0 {
            // It may never have moved, or have been put back.
            let stat = if_there(directories.stat(root, held)).map_err(failed)?;
            if stat.is_some_and(|stat| stat.inode == *inode) {
                let tree = directories.walk(root, held).map_err(failed)?;
                search(root, (tree.fd, b"."), path, u64::MAX)?;
            }
        }
        Ok(())
    }
}

/// False if it would take more than that effort.
fn search(root: &Root, top: (Fd, &[u8]), path: &[u8], mut effort: u64) -> Result<bool> {
    let mut refusal = Ok(());
    let walked = walk_directories(root, top, |visit| {
        if visit.is_leaving || refusal.is_err() || effort == 0 {
            return Ok(false);
        }
        if visit.name == DIRECTORY.as_bytes() && !visit.path.is_empty() {
            let above = &visit.path[..visit.path.len() - visit.name.len() - 1];
            refusal = refuse_root(root, visit.dir, &[path, above].concat());
        }
        let stat = root.disk.stat(visit.dir, visit.name)?;
        if stat.may_have_subdirectories() {
            effort = effort.saturating_sub(u64::from(stat.links) + stat.size_bytes / 1024);
        }
        Ok(stat.may_have_subdirectories() && effort != 0)
    });
    refusal?;
    match walked {
        Ok(()) | Err(Errno::ACCESS) => Ok(effort != 0),
        Err(errno) => Err(failed(errno)),
    }
}

fn failed(errno: Errno) -> Error {
    Error::io(errno, "looking for another store in the tree")
}
