//! The hold: `.rescind/hold-XID`, where a transaction's removed and not yet placed files wait.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::vec::Vec;

use super::directories::{Directories, Directory};
use crate::store::disk::{Change, Errno, File, Io, Open};
use crate::store::engine::Engine;
use crate::store::error::Doing;
use crate::store::writer::Writer;
use crate::store::{DIRECTORY, Result};

const PREFIX: &str = "hold-";

pub(super) fn make(writer: &mut Writer, directories: &mut Directories) -> Result<Arc<Directory>> {
    let (engine, name) = (&*writer.engine, std::format!("{PREFIX}{}", writer.xid));
    writer.will_keep_files()?;
    match engine.disk.change(engine.home.fd, name.as_bytes(), Change::MakeDirectory(0o700)) {
        Ok(()) | Err(Errno::EXIST) => {}
        failed => failed.doing("making", &name)?,
    }
    writer.unsynced.add_directory(engine, engine.home.fd)?;
    directories.walk(engine, std::format!("{DIRECTORY}/{name}").as_bytes()).doing("opening", &name)
}

/// The transactions that have a hold.
pub(super) fn owners(engine: &Engine) -> Result<Vec<u64>> {
    let mut xids = Vec::new();
    let mut visit = |name: &[u8]| {
        xids.extend(
            name.strip_prefix(PREFIX.as_bytes())
                .and_then(|xid| str::from_utf8(xid).ok()?.parse::<u64>().ok()),
        );
        true
    };
    engine.disk.list(engine.home.fd, b"", &mut visit).doing("listing", "")?;
    Ok(xids)
}

/// What cannot be removed now is tried again by a later drain.
pub(super) fn remove(engine: &Engine, xid: u64) {
    match empty_and_remove(engine, std::format!("{PREFIX}{xid}").as_bytes()) {
        Ok(()) | Err(Errno::NOENT) => {}
        Err(_) => engine.control().has_leftovers.store(1, SeqCst),
    }
}

fn empty_and_remove(engine: &Engine, name: &[u8]) -> Io<()> {
    let (disk, hold) =
        (&engine.disk, File::open(&engine.disk, engine.home.fd, name, Open::Lookup)?);
    disk.list(hold.fd, b"", &mut |held| {
        // One that stays makes the last call fail. A directory that another program has put files
        // into is among those.
        if disk.change(hold.fd, held, Change::Unlink) == Err(Errno::ISDIR) {
            let _ = disk.change(hold.fd, held, Change::RemoveDirectory);
        }
        true
    })?;
    disk.change(engine.home.fd, name, Change::RemoveDirectory)
}
