//! The store and file operations on real files, with real threads and processes.

mod bad_input;
mod child;
mod copies;
mod costs;
#[cfg(target_arch = "x86_64")]
mod instants;
mod kept;
mod kills;
mod leftovers;
mod limits;
#[path = "../sim/operation.rs"]
mod operation;
mod others;
mod pages;
mod place;
mod scenarios;
mod setups;
mod shared_syncs;
mod sharing;
mod space;
mod staleness;
mod tasks;
mod trees;
mod twin;
mod waits;
