//! Finding a prepared transaction by its GID. The prepare record is the truth, and fills this table.

use std::vec::Vec;

use crate::Region;
use crate::os::error::Result;
use crate::os::shared::{Carver, Part};
use crate::prepared::{Entry, MAX_GID_BYTES, Table};
use crate::store::log::Mode;

/// The shared memory of [`Gids`].
pub(super) struct GidTable {
    is_made: Part<u32>,
    bytes: Part<u8>,
    mode: Mode,
}

impl GidTable {
    pub fn new(carver: &mut Carver, mode: Mode) -> Result<Self> {
        let size_bytes = Table::size(mode.geometry.transactions as _)?;
        Ok(Self { is_made: carver.state(), bytes: carver.far(size_bytes), mode })
    }

    /// # Safety
    /// The caller holds the store's mutex for as long as the result lives, and has no other.
    #[inline(always)]
    pub unsafe fn locked(&self) -> Gids<'_> {
        Gids(self)
    }
}

pub(super) struct Gids<'a>(&'a GidTable);

impl Gids<'_> {
    fn is_made(&mut self) -> &mut u32 {
        // SAFETY: the mutex is held, and `&mut self` allows no second reference.
        unsafe { &mut self.0.is_made.locked()[0] }
    }

    /// Made on first use: most stores never prepare, and should not pay to clear it.
    fn table(&mut self) -> Result<Table<'_>> {
        if *self.is_made() == 0 {
            self.0.bytes.grow()?;
        }
        // SAFETY: as in `is_made`; the part is aligned as a region must be.
        let region =
            unsafe { Region::from_raw(self.0.bytes.first(), self.0.bytes.locked().len())? };
        if *self.is_made() != 0 {
            return Ok(Table::attach(region)?);
        }
        let table = Table::init(region, self.0.mode.geometry.transactions as _, self.0.mode.salt)?;
        *self.is_made() = 1;
        Ok(table)
    }

    pub fn clear(&mut self) {
        *self.is_made() = 0;
    }

    /// Refuses a GID that is too long or in use.
    pub fn add(&mut self, xid: u64, gid: &[u8], position: u64) -> Result<()> {
        self.table()?.add(Entry::new(xid, gid, position, position))?;
        Ok(())
    }

    pub fn remove(&mut self, xid: u64) -> Result<()> {
        self.table()?.remove(xid)?;
        Ok(())
    }

    pub fn xid_of(&mut self, gid: &[u8]) -> Result<Option<u64>> {
        // Asking about a GID that could be one needs no table.
        if *self.is_made() == 0 && gid.len() <= MAX_GID_BYTES {
            return Ok(None);
        }
        Ok(self.table()?.find_gid(gid)?.map(|entry| entry.xid))
    }

    pub fn gid_of(&mut self, xid: u64) -> Result<Option<Vec<u8>>> {
        if *self.is_made() == 0 {
            return Ok(None);
        }
        Ok(self.table()?.find_xid(xid)?.map(|entry| entry.gid.to_vec()))
    }
}
