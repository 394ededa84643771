//! Making a store, opening it, recovering it, keeping its recovery short, and closing it.

mod checkpoint;
mod erasure;
mod front;
mod open;
mod options;
mod recover;
mod replay;
mod snapshot;
mod trust;

pub(crate) use open::Attachment;
pub use options::{Access, Durability, Options};
pub(crate) use recover::Holdings;
pub use recover::Recovery;
