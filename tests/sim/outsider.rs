//! Another program, which goes around the store. Its calls never fail.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rescind::store::disk::{Change, Disk, Fd, Io, Open};

use crate::disk::Sim;

/// `path` is absolute, or from the root.
fn in_parent<T>(sim: &Sim, path: &Path, work: impl FnOnce(&Sim, Fd, &[u8]) -> Io<T>) -> Io<T> {
    let (disk, path) = (sim.reliable(), path.strip_prefix("/root").unwrap_or(path));
    let mut dir = disk.open_root(b"")?.0;
    for name in path.parent().unwrap() {
        let below = disk.open(dir, name.as_bytes(), Open::Lookup);
        disk.close(dir);
        dir = below?;
    }
    let done = work(&disk, dir, path.file_name().unwrap().as_bytes());
    disk.close(dir);
    done
}

/// Writes a file, or with `None` makes a directory.
pub fn make(sim: &Sim, path: &Path, data: Option<&[u8]>) {
    let made = in_parent(sim, path, |disk, dir, name| {
        let Some(data) = data else { return disk.change(dir, name, Change::MakeDirectory(0o777)) };
        let file = disk.open(dir, name, Open::Create)?;
        disk.write(file, 0, data).map(|()| disk.close(file))
    });
    made.unwrap();
}

pub fn read(sim: &Sim, path: &Path) -> Option<Vec<u8>> {
    let read = in_parent(sim, path, |disk, dir, name| {
        let (file, mut bytes) = (disk.open(dir, name, Open::Read)?, vec![0; 100]);
        let count = disk.read(file, 0, &mut bytes)?;
        disk.close(file);
        Ok(bytes[..count].to_vec())
    });
    read.ok()
}
