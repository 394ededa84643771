//! Opening a store, with file operations as its built-in records.

use std::any::Any;
use std::boxed::Box;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::vec::Vec;

use super::inverse::Inverse;
use super::origin::{self, Translations};
use super::{backward, hold};
use crate::store::builtin::{Builtin, Progress};
use crate::store::engine::Engine;
use crate::store::{Options, Result, Store, Task};
use crate::undo::Record;

/// Opens the store in `ROOT/.rescind`, and recovers it. The root must exist.
///
/// Recovery aborts what had no decision and undoes none of it, so it returns in constant time.
/// [`Store::drain`] waits until the files are right for every program.
///
/// # Errors
/// `Io`; `Damaged`, with the file and offset; `Version` for a newer format; `Unsupported` if the
/// kernel or file system lacks something; `Unvouched`; `State` if another process has the store
/// open at the other durability; `NotFound` if there is no store and none may be made.
pub fn open(root: impl AsRef<Path>, options: Options) -> Result<Store> {
    let root = root.as_ref();
    let root_as_given = std::path::absolute(root).unwrap_or_default().into_os_string().into_vec();
    let files = Files { root_as_given, translations: OnceLock::new() };
    Store::open(root.as_os_str().as_bytes(), &options, Box::new(files))
}

/// [`open`], on a thread of its own. For a store with no worker it runs at once, on this one.
pub fn open_async(root: impl AsRef<Path>, options: Options) -> Task<Store> {
    let root = root.as_ref().to_path_buf();
    if options.worker {
        Task::detached(move || open(root, options))
    } else {
        Task::finished(open(root, options))
    }
}

pub(super) struct Files {
    /// Absolute, with its links unresolved: callers build paths from this one too.
    root_as_given: Vec<u8>,
    pub translations: OnceLock<Translations>,
}

impl Files {
    #[inline]
    pub fn of(engine: &Engine) -> &Self {
        (&*engine.builtin as &dyn Any).downcast_ref().expect("`open` makes every store")
    }
}

/// The absolute paths by which the root is known.
pub(super) fn root_paths(engine: &Engine) -> impl Iterator<Item = &[u8]> {
    [&*Files::of(engine).root_as_given, &*engine.root_path].into_iter()
}

impl Builtin for Files {
    fn created(&self, engine: &Engine) -> Result<()> {
        origin::record(engine)
    }

    fn undo(&self, engine: &Arc<Engine>, xid: u64, lowest: u64) -> Result<()> {
        backward::undo(engine, xid, lowest)
    }

    fn step(&self, engine: &Arc<Engine>, xid: u64, budget_records: usize) -> Result<Progress> {
        backward::step(engine, xid, budget_records)
    }

    fn ended(&self, engine: &Engine, xid: u64) {
        hold::remove(engine, xid);
    }

    fn leftovers(&self, engine: &Engine) -> Result<Vec<u64>> {
        hold::owners(engine)
    }

    fn describe(&self, record: &Record<'_>) -> Result<(&'static str, Vec<u8>)> {
        let inverse = Inverse::decode(record)?;
        Ok((inverse.what(), inverse.path().to_vec()))
    }
}
