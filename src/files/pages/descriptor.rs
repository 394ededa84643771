//! One descriptor for each paged file, closed only when that drops no one's lock.
//!
//! Closing any descriptor of a file drops all the POSIX locks that the process has on it, and
//! database engines rest on those.

use std::collections::{HashMap, VecDeque};
use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex, Weak};
use std::vec::Vec;

use crate::files::records::place::Identity;
use crate::os::disk::{Disk, Errno, Fd, Io, Open, Stat};
use crate::os::file::File;
use crate::os::locked;

const MOST_PINNED: usize = 64;

/// Descriptors that no one needs, of files that were locked when they should have closed.
static PARKED: Mutex<Vec<(Stat, File)>> = Mutex::new(Vec::new());

fn is_same(one: &Stat, other: &Stat) -> bool {
    (one.device, one.inode, one.born) == (other.device, other.inode, other.born)
}

pub(crate) struct Descriptor {
    file: ManuallyDrop<File>,
    pub stat: Stat,
    pub identity: Identity,
    /// Why it is open only to read.
    pub refusal: Option<Errno>,
}

impl Descriptor {
    fn open(disk: &Arc<dyn Disk>, dir: Fd, name: &[u8], seen: &Stat) -> Io<Self> {
        // A forked child may find the lock held for ever.
        let parked = PARKED.try_lock().ok().and_then(|mut parked| {
            let at = parked.iter().position(|(stat, _)| is_same(stat, seen))?;
            Some(parked.swap_remove(at).1)
        });
        let (file, refusal) =
            match parked.map_or_else(|| File::open(disk, dir, name, Open::ReadWrite), Ok) {
                Err(errno @ (Errno::ACCESS | Errno::PERM | Errno::ROFS)) => {
                    (File::open(disk, dir, name, Open::Read)?, Some(errno))
                }
                file => (file?, None),
            };
        let stat = disk.stat(file.fd, b"")?;
        let identity = Identity::of(&**disk, file.fd, b"", &stat);
        Ok(Self { file: ManuallyDrop::new(file), stat, identity, refusal })
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn fd(&self) -> Fd {
        self.file.fd
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let file = unsafe { ManuallyDrop::take(&mut self.file) };
        match PARKED.try_lock() {
            Ok(mut parked) => {
                // One that may only read is never handed out again.
                let stat = Stat { inode: self.refusal.map_or(self.stat.inode, |_| 0), ..self.stat };
                parked.push((stat, file));
                parked.retain(|(_, file)| file.is_locked());
            }
            Err(_) if file.is_locked() => std::mem::forget(file),
            Err(_) => {}
        }
    }
}

#[derive(Default)]
struct Known {
    /// By inode and birth time.
    open: HashMap<(u64, u64), Weak<Descriptor>>,
    pinned: VecDeque<Arc<Descriptor>>,
}

/// The paged files that are open in one store.
#[derive(Default)]
pub(crate) struct Descriptors(Mutex<Known>);

impl Descriptors {
    pub fn find(&self, identity: &Identity) -> Option<Arc<Descriptor>> {
        let (known, [inode, born, _]) = (locked(&self.0), identity.numbers());
        known.open.get(&(inode, born))?.upgrade().filter(|found| found.identity.is(identity))
    }

    /// The file that `seen` was just taken of, or one that has taken its name since. With `pins`, it
    /// stays open until a caller without takes it over: the worker's close could not be timed
    /// against another thread's lock.
    pub fn open(
        &self,
        disk: &Arc<dyn Disk>,
        (dir, name): (Fd, &[u8]),
        seen: &Stat,
        pins: bool,
    ) -> Io<Arc<Descriptor>> {
        let known = &mut *locked(&self.0);
        let open = known.open.get(&(seen.inode, seen.born)).and_then(Weak::upgrade);
        if let Some(open) = open.filter(|open| is_same(&open.stat, seen)) {
            known.pinned.retain(|pinned| pins || !Arc::ptr_eq(pinned, &open));
            return Ok(open);
        }
        let opened = Arc::new(Descriptor::open(disk, dir, name, seen)?);
        if known.open.len() == known.open.capacity() {
            known.open.retain(|_, open| open.strong_count() != 0);
        }
        known.open.insert((opened.stat.inode, opened.stat.born), Arc::downgrade(&opened));
        if pins {
            known.pinned.push_front(opened.clone());
            known.pinned.truncate(MOST_PINNED);
        }
        Ok(opened)
    }
}
