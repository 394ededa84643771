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

/// What it may do to a path. A `u8` is the one byte that it writes.
#[derive(Clone, Copy, Debug)]
pub enum Deed<'a> {
    Edit(u64, u8),
    Append(u8),
    Truncate(u64),
    /// As `cp` or `cp -p` would put a backup over it.
    Restore {
        mark: u8,
        seconds: Option<i64>,
    },
    /// With a new file.
    Replace(u8),
    Remove,
    Move(&'a Path),
    Link(&'a Path),
}

pub fn intrude(sim: &Sim, path: &Path, deed: Deed<'_>) -> Io<()> {
    in_parent(sim, path, |disk, dir, name| {
        let edit = |how, work: &dyn Fn(Fd) -> Io<()>| {
            let file = disk.open(dir, name, how)?;
            (work(file), disk.close(file)).0
        };
        let elsewhere =
            |to, change| in_parent(sim, to, |disk, at, new| disk.change(at, new, change));
        match deed {
            Deed::Edit(offset, mark) => {
                edit(Open::Write, &|file| disk.write(file, offset, &[mark]))
            }
            Deed::Append(mark) => edit(Open::Write, &|file| {
                disk.write(file, disk.stat(file, b"")?.size_bytes, &[mark])
            }),
            Deed::Truncate(size_bytes) => {
                edit(Open::Write, &|file| disk.set_size(file, size_bytes))
            }
            Deed::Restore { mark, seconds } => edit(Open::Write, &|file| {
                disk.set_size(file, 0).and_then(|()| disk.write(file, 3, &[mark]))?;
                seconds.map_or(Ok(()), |old| disk.change(file, b"", Change::Modified((old, 0))))
            }),
            Deed::Replace(mark) => {
                let _ = disk.change(dir, name, Change::Unlink);
                edit(Open::Create, &|file| disk.write(file, 0, &[mark]))
            }
            Deed::Remove => disk.change(dir, name, Change::Unlink),
            Deed::Move(to) => elsewhere(to, Change::MoveFrom(dir, name)),
            Deed::Link(to) => elsewhere(to, Change::LinkTo(dir, name)),
        }
    })
}
