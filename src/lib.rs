//! Rollback and recovery for databases, without the steps that grow with size.
//!
//! | piece | job | needs |
//! | --- | --- | --- |
//! | [`pool`] | find the buffers of truncated or dropped relations | `no_std` |
//! | [`undo`] | walk undo chains; abort in constant time | `no_std` |
//! | [`prepared`] | replay two-phase commit from memory | `no_std` |
//! | [`store`] | undo and two-phase commit, durable and async | `std` |
//! | [`files`] | file operations that roll back | `std` |
//!
//! The `no_std` pieces never allocate: each lives in a [`Region`] that the caller owns.

#![no_std]

#[cfg(any(feature = "std", test))]
extern crate std;

mod error;
#[cfg(feature = "std")]
mod os;
mod prefetch;
mod region;

pub mod pool;
pub mod prepared;
pub mod undo;

#[cfg(feature = "std")]
pub mod files;
#[cfg(feature = "std")]
pub mod store;

#[cfg(feature = "capi")]
mod ffi;

pub use error::{Error, ErrorKind};
#[cfg(feature = "std")]
#[doc(inline)]
pub use files::pages;
pub use region::{Line, Region};
#[cfg(feature = "std")]
pub use store::handle::{open, open_async};

/// The piece that every store carries. The store knows it only as a [`store::face::Piece`].
#[cfg(feature = "std")]
type Pieces = files::piece::Files;

/// Runs the Rust examples of the README and the manual.
#[cfg(all(doctest, feature = "std"))]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/store.md")]
struct Manual;
