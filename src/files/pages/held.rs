//! Writes that wait in memory for the log's next sync, so that one sync serves many.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, Weak};
use std::vec::Vec;

use crate::os::locked;

/// What one transaction has yet to write to one file.
#[derive(Default)]
pub(crate) struct Waiting {
    /// By number. The end of the file may make one short.
    pub pages: BTreeMap<u64, Vec<u8>>,
    /// The size that they will give the file, or 0.
    pub size_bytes: u64,
}

pub(crate) type Held = Mutex<Waiting>;

/// Lets the other threads of a process read what a transaction holds.
#[derive(Default)]
pub(crate) struct AllHeld {
    /// By xid and the file's key.
    each: Mutex<HashMap<(u64, u64), Weak<Held>>>,
    /// Changes after held pages have reached their file, and before they are forgotten.
    releases: AtomicU64,
}

impl AllHeld {
    pub fn add(&self, xid: u64, file_key: u64) -> Arc<Held> {
        let (held, mut each) = (Arc::default(), locked(&self.each));
        if each.len() == each.capacity() {
            each.retain(|_, held| held.strong_count() != 0);
        }
        each.insert((xid, file_key), Arc::downgrade(&held));
        held
    }

    pub fn find(&self, xid: u64, file_key: u64) -> Option<Arc<Held>> {
        locked(&self.each).get(&(xid, file_key))?.upgrade()
    }

    pub fn releases(&self) -> u64 {
        self.releases.load(SeqCst)
    }

    pub fn count_release(&self) {
        self.releases.fetch_add(1, SeqCst);
    }
}
