//! The signs of the SQLite VFS: a directory `DATABASE-journal` keeps a stock SQLite out while the
//! database has a guard, and must go once that is lifted.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, unlinkat};

use crate::output::{Failure, Outcome};

const NOTE: &str = "README.rescind";
/// The size of an empty database whose guard a power cut has left as zeros.
const GUARD_END: usize = 92;

/// Takes down those that no writer holds and no guard needs, and gives their databases.
pub fn take_down_all(directory: &Path) -> Outcome<Vec<PathBuf>> {
    let mut freed = Vec::new();
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        let sign = entry.path();
        let Some(database) = sign.as_os_str().as_bytes().strip_suffix(b"-journal") else {
            continue;
        };
        let database = Path::new(OsStr::from_bytes(database));
        if entry.file_type().is_ok_and(|found| found.is_dir()) {
            match take_down(&sign, database, directory) {
                Ok(is_down) => freed.extend(is_down.then(|| database.to_path_buf())),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => return Err(Failure::io(&sign, error)),
            }
        }
    }
    Ok(freed)
}

fn open(path: &Path, flags: i32) -> io::Result<File> {
    File::options().read(true).custom_flags(flags | libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)
}

fn take_down(path: &Path, database: &Path, directory: &Path) -> io::Result<bool> {
    // One that cannot be listed is no sign: a sign is as open as its database.
    let Ok(names) = fs::read_dir(path) else { return Ok(false) };
    let names: Vec<_> = names.take(2).flatten().map(|entry| entry.file_name()).collect();
    let sign = open(path, libc::O_DIRECTORY)?;
    if names.iter().any(|name| name != NOTE)
        || sign.try_lock().is_err()
        || sign.metadata()?.ino() != path.symlink_metadata()?.ino()
    {
        return Ok(false);
    }
    let has_note = !names.is_empty();
    if database.symlink_metadata().is_ok_and(|found| found.is_file()) {
        let (file, mut header) = (open(database, 0)?, Vec::new());
        (&file).take(100).read_to_end(&mut header)?;
        let is_guarded = header.get(19..23) == Some(b"rscd")
            || (header.len() == GUARD_END && header[..20] == [0; 20]);
        if is_guarded || !(has_note || header.is_empty() || header.starts_with(b"SQLite format 3"))
        {
            return Ok(false);
        }
        file.sync_data()?;
    } else if !has_note {
        return Ok(false);
    }
    if has_note {
        unlinkat(&sign, NOTE, AtFlags::empty())?;
    }
    fs::remove_dir(path)?;
    File::open(directory)?.sync_all().map(|()| true)
}
