//! Transactions: their chains of records, who owns each key, leases, waits and two-phase commit.
//!
//! The table, the index, the GIDs and the waits each keep their own state. A [`Ledger`] is all of
//! them under the store's mutex, and is the one place that keeps them in step with the log.

mod about;
mod chain;
mod gids;
mod index;
mod lease;
mod ledger;
mod manager;
mod reader;
mod rebuild;
mod stamps;
mod table;
mod taken;
mod takings;
mod waits;
mod writer;
mod writes;

pub use about::MAX_LABEL_BYTES;
pub(crate) use chain::{
    ChainId, FIRST_FILE_KIND, Family, KIND_COMMIT, KIND_MARK, sequence_of, xid_of,
};
pub(crate) use index::MAX_LEVELS;
pub(crate) use lease::{Lease, Leasing, Need};
pub(crate) use ledger::{Books, Ledger, SavedTransaction};
pub(crate) use manager::{Owner, Transactions, Upkeep};
pub(crate) use reader::Reader;
pub(crate) use table::Stage;
pub(crate) use waits::Blocked;
pub(crate) use writer::{Appended, Writer, waits_for_host};
pub(crate) use writes::Writes;
