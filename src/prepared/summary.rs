//! The table as a whole: its counts, what it still needs, and its entries in log order.

use core::fmt;

use super::memory::DAMAGED;
use super::{Stage, Table};
use crate::{Error, ErrorKind};

/// The counts of a table, and what it holds back. It displays as one line for the host's log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Summary {
    /// All entries.
    pub count: usize,
    /// Those that are spilled.
    pub spilled: usize,
    /// Those that are reserved. The rest are in the log.
    pub reserved: usize,
    /// The least xid of any entry.
    pub oldest_xid: Option<u64>,
    /// The least start of any entry whose state is durable only in the log.
    pub oldest_position: Option<u64>,
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.count {
            0 => return f.write_str("no prepared transactions"),
            1 => f.write_str("1 prepared transaction")?,
            count => write!(f, "{count} prepared transactions")?,
        }
        let logged = self.count.saturating_sub(self.spilled).saturating_sub(self.reserved);
        write!(f, ": {} spilled, {logged} in the log", self.spilled)?;
        match self.reserved {
            0 => Ok(()),
            reserved => write!(f, ", {reserved} reserved"),
        }
    }
}

impl Table<'_> {
    /// Sums up the table, in one pass over the slots that have ever been used.
    pub fn summarize(&self) -> Result<Summary, Error> {
        let least = |so_far: Option<u64>, value| Some(so_far.map_or(value, |old| old.min(value)));
        let mut summary = Summary::default();
        for (_, slot, stage) in self.parts()?.occupied(1) {
            summary.count += 1;
            summary.oldest_xid = least(summary.oldest_xid, slot.xid);
            match stage {
                Stage::Spilled => summary.spilled += 1,
                Stage::Reserved => summary.reserved += 1,
                _ => summary.oldest_position = least(summary.oldest_position, slot.start),
            }
        }
        Ok(summary)
    }

    /// Writes every xid to the front of `xids` in log order, for promotion, and returns that part.
    ///
    /// The order is by start, then xid. So entries that were added as spilled, with no positions,
    /// come first; reserved ones come last.
    ///
    /// # Errors
    /// `TooSmall` if `xids` is shorter than [`count`](Self::count).
    pub fn list<'x>(&self, xids: &'x mut [u64]) -> Result<&'x [u64], Error> {
        let parts = self.parts()?;
        let too_small = Error::new(ErrorKind::TooSmall, "the array cannot hold every xid");
        let list = xids.get_mut(..parts.header.count as usize).ok_or(too_small)?;
        // The array holds slot numbers while it is sorted.
        let mut numbers = parts.occupied(1).map(|(number, ..)| number as u64);
        for item in list.iter_mut() {
            *item = numbers.next().ok_or(DAMAGED)?;
        }
        list.sort_unstable_by_key(|&number| {
            let slot = parts.slots.get(number as usize)?;
            Some((slot.stage == Stage::Reserved as u32, slot.start, slot.xid))
        });
        for item in list.iter_mut() {
            *item = parts.slots.get(*item as usize).ok_or(DAMAGED)?.xid;
        }
        Ok(list)
    }
}
