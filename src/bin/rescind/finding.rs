//! From what a shell's user types to a store, a path in it, and a transaction.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use rescind::ErrorKind;
use rescind::store::{Access, Options, Result, Store, Unfinished};

use crate::arguments::Name;
use crate::output::{Failure, Outcome};

pub const STORE_DIRECTORY: &str = ".rescind";

/// Both paths are absolute, with no links in them.
pub struct Site {
    pub root: PathBuf,
    /// The directory that was given as ROOT: the root, or one beneath it.
    pub given: PathBuf,
}

impl Site {
    /// The nearest store at or above a directory, within its file system. With none, the directory
    /// is taken for the root. `may_join` is shown the `.rescind` of one that lies above.
    pub fn find(typed: &Path, may_join: impl Fn(&Metadata) -> bool) -> Outcome<Self> {
        let failed = |error| Failure::io(typed, error);
        let mut given = typed.canonicalize().map_err(failed)?;
        let own = given.metadata().map_err(failed)?;
        if !own.is_dir() {
            return Err(failed(rustix::io::Errno::NOTDIR.into()));
        }
        if let Some(root) =
            given.ancestors().find(|above| above.ends_with(STORE_DIRECTORY)).and_then(Path::parent)
        {
            given = root.to_path_buf();
        }
        let is_near = |above: &&Path| above.metadata().is_ok_and(|above| above.dev() == own.dev());
        let is_root = |above: &&Path| {
            let home = above.join(STORE_DIRECTORY).symlink_metadata();
            home.is_ok_and(|home| *above == given || home.is_dir() && may_join(&home))
        };
        let root = given.ancestors().take_while(is_near).find(is_root).unwrap_or(&given);
        Ok(Self { root: root.to_path_buf(), given })
    }

    pub fn has_store(&self) -> bool {
        self.root.join(STORE_DIRECTORY).symlink_metadata().is_ok()
    }

    pub fn open(&self, access: Access, accept_unvouched: bool) -> Result<Store> {
        let options = Options::default().access(access).accept_unvouched(accept_unvouched);
        rescind::open(&self.root, options.worker(false))
    }

    /// What a path means when it is followed from `start`, as a path from the root. Links are
    /// followed until it is beneath the root; from there that is the store's affair.
    pub fn follow(&self, start: &Path, typed: &Path) -> Option<PathBuf> {
        let mut at = start.to_path_buf();
        for component in typed.components() {
            match component {
                Component::CurDir => {}
                Component::ParentDir => {
                    at = at.canonicalize().unwrap_or(at);
                    at.pop();
                }
                _ if at.starts_with(&self.root) && component != Component::RootDir => {
                    at.push(component)
                }
                _ => at = at.join(component).canonicalize().ok()?,
            }
        }
        let rest = at.strip_prefix(&self.root).ok()?;
        Some(if rest == Path::new("") { Path::new(".") } else { rest }.to_path_buf())
    }

    /// What a path means to the shell, if that is beneath the root.
    pub fn as_in_shell(&self, typed: &Path) -> Option<PathBuf> {
        let start = if typed.is_absolute() { "/".into() } else { std::env::current_dir().ok()? };
        self.follow(&start, typed)
    }

    /// All that a path may mean, the likeliest first: messages give paths from the root.
    pub fn meanings(&self, typed: &Path) -> Vec<PathBuf> {
        let mut meanings = [
            self.follow(&self.given, typed),
            self.as_in_shell(typed),
            self.follow(&self.root, typed),
        ];
        if is_dotted(typed) && typed != Path::new(".") {
            meanings.swap(0, 1);
        }
        let mut distinct = Vec::new();
        for meaning in meanings.into_iter().flatten() {
            // No guess may widen a path to the whole root.
            if !distinct.contains(&meaning) && (distinct.is_empty() || meaning != Path::new(".")) {
                distinct.push(meaning);
            }
        }
        distinct
    }

    pub fn outside(&self, typed: &Path) -> Failure {
        let message = format!("{typed:?}: the path leads outside the root, {:?}", self.root);
        Failure::new(ErrorKind::OutsideRoot, message)
    }
}

/// Whether it starts with `.` or `..`.
pub fn is_dotted(typed: &Path) -> bool {
    matches!(typed.components().next(), Some(Component::CurDir | Component::ParentDir))
}

/// A GID comes first, since one may look like a number.
pub fn find_transaction(store: &Store, name: &Name) -> Result<Option<Unfinished>> {
    let (unfinished, gid) = (store.unfinished()?, Some(name.as_gid()));
    let by_xid = || unfinished.iter().find(|found| Some(found.xid) == name.as_xid());
    Ok(unfinished.iter().find(|found| found.gid == gid).or_else(by_xid).cloned())
}
