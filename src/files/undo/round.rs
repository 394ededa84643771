//! The inverses that have been applied since the last mark, and will share their syncs.

use std::collections::HashMap;

use crate::os::error::Result;
use crate::store::face::Lease;
use crate::undo::Record;

const MOST_RECORDS: usize = 1024;

#[derive(Default)]
pub(super) struct Round {
    /// For each key that it has settled, the newest record that is still pending.
    unmarked: HashMap<u64, u64>,
    /// The footprints of its inverses.
    touched: HashMap<u64, bool>,
    /// See [`writes_pages`](super::order::writes_pages).
    pub writes_pages: Option<bool>,
    records: usize,
}

impl Round {
    pub fn records(&self) -> usize {
        self.records
    }

    /// The position of a key's newest pending record, or 0.
    pub fn newest(&self, lease: &Lease, key: u64) -> Result<u64> {
        self.unmarked.get(&key).map_or_else(|| lease.newest(key), |&position| Ok(position))
    }

    /// Whether an inverse with this footprint may join.
    pub fn admits(&self, lease: &Lease, footprint: &[(u64, bool)]) -> bool {
        let clashes = |&(key, orders): &(u64, bool)| {
            self.touched.get(&key).is_some_and(|&ordered| ordered || orders)
        };
        !footprint.iter().any(clashes) && self.records < lease.most_records().min(MOST_RECORDS)
    }

    pub fn add(&mut self, lease: &mut Lease, record: &Record<'_>, footprint: &[(u64, bool)]) {
        self.touched.extend(footprint.iter().copied());
        self.records += 1;
        self.unmarked.extend(record.keys().iter().copied().zip(record.links().iter().copied()));
        lease.settled(record, record.position() == lease.head());
    }

    pub fn clear(&mut self) {
        self.unmarked.clear();
        self.touched.clear();
        (self.writes_pages, self.records) = (None, 0);
    }
}
