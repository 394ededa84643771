//! The store and file operations on real files, with real threads and processes.

mod bad_input;
mod child;
mod copies;
mod costs;
mod kills;
mod limits;
#[path = "../sim/operation.rs"]
mod operation;
mod place;
mod scenarios;
mod sharing;
mod tasks;
mod twin;
