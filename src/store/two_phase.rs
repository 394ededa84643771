//! Two-phase commit. The prepare record is the truth; a `prepared::Table` finds it by GID.

use std::vec::Vec;

use super::apply::{KIND_ABORT, KIND_COMMIT, KIND_PREPARE};
use super::engine::{Engine, Locked};
use super::error::{Error, Result};
use super::log::{Placing, control_record};
use super::shared::PREPARED;
use crate::prepared::{Entry, Table};
use crate::{ErrorKind, Region};

impl Locked<'_> {
    /// Made on first use: most stores never prepare, and should not pay to clear it.
    fn table(&mut self) -> Result<Table<'_>> {
        let (engine, offsets) = (self.engine, self.engine.offsets);
        // SAFETY: the table's bytes lie there, and the mutex makes them ours.
        let region = unsafe {
            Region::from_raw(engine.shared_base().add(offsets.table), offsets.table_bytes)?
        };
        if self.state.has_table != 0 {
            return Ok(Table::attach(region)?);
        }
        let table = Table::init(region, engine.geometry.transactions as _, engine.salt)?;
        self.state.has_table = 1;
        Ok(table)
    }

    /// Fills the table from the prepared transactions' own records.
    pub fn load_table(&mut self) -> Result<()> {
        self.state.has_table = 0;
        for at in 0..self.slots().len() {
            let slot = self.slots()[at];
            if slot.phase == PREPARED {
                let guard = crossbeam_epoch::pin();
                let gid = self.read(slot.prepare, &guard)?.payload();
                self.table()?.replay(Entry::new(slot.xid, gid, slot.prepare, slot.prepare))?;
            }
        }
        Ok(())
    }

    pub fn gid_of(&mut self, xid: u64) -> Result<Option<Vec<u8>>> {
        if self.state.has_table == 0 {
            return Ok(None);
        }
        Ok(self.table()?.find_xid(xid)?.map(|entry| entry.gid.to_vec()))
    }

    /// Returns the position that must be durable.
    pub fn prepare(&mut self, xid: u64, gid: &[u8]) -> Result<u64> {
        let (record, position) = (control_record(KIND_PREPARE, 0, gid), self.engine.end());
        self.table()?.add(Entry::new(xid, gid, position, position))?;
        let placing = Placing { xid, ..Placing::default() };
        if let Err(error) =
            self.make_room(record.stride(0), 0).and_then(|()| self.append(record, placing))
        {
            self.table()?.remove(xid)?;
            return Err(error);
        }
        Ok(self.engine.end())
    }
}

impl Engine {
    /// Writes the decision of a prepared transaction. Returns its xid, and the position that must be
    /// durable. Of two callers, the second finds no such GID.
    pub(super) fn decide(&self, gid: &[u8], commit: bool) -> Result<(u64, u64)> {
        self.check_writable()?;
        let mut locked = self.lock()?;
        let Some(xid) = locked.table()?.find_gid(gid)?.map(|entry| entry.xid) else {
            let cause = std::format!("no transaction is prepared as \"{}\"", gid.escape_ascii());
            return Err(Error::new(ErrorKind::NotFound, cause));
        };
        let kind = if commit { KIND_COMMIT } else { KIND_ABORT };
        locked.append(control_record(kind, 0, &[]), Placing { xid, ..Placing::default() })?;
        locked.table()?.remove(xid)?;
        Ok((xid, self.end()))
    }
}
