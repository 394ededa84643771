//! How a store is opened.

use std::fmt;
use std::sync::Arc;

use crate::os::disk::Disk;
use crate::os::linux::Linux;
use crate::store::log::Geometry;

/// What an acknowledged commit survives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Durability {
    /// A power cut.
    #[default]
    Power,
    /// The death of the process. The store never syncs.
    Process,
}

/// What an open may do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Access {
    /// Make the store if there is none, and recover it.
    #[default]
    Create,
    /// Recover a store that exists, at the durability that it was last used with.
    Existing,
    /// Look at a store that exists, and change nothing.
    Inspect,
}

/// The settings of [`open`](crate::open).
#[derive(Clone)]
pub struct Options {
    pub(crate) durability: Durability,
    pub(crate) access: Access,
    pub(crate) worker: bool,
    pub(crate) accept_unvouched: bool,
    pub(crate) geometry: Geometry,
    pub(crate) disk: Arc<dyn Disk>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            durability: Durability::Power,
            access: Access::Create,
            worker: true,
            accept_unvouched: false,
            geometry: Geometry::STANDARD,
            disk: Arc::new(Linux),
        }
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Options").field("durability", &self.durability))
            .field("access", &self.access)
            .field("worker", &self.worker)
            .field("accept_unvouched", &self.accept_unvouched)
            .finish_non_exhaustive()
    }
}

impl Options {
    /// All processes that have the store open at one time must ask for the same.
    pub fn durability(self, durability: Durability) -> Self {
        Self { durability, ..self }
    }

    /// Whether the store may be made, and changed.
    pub fn access(self, access: Access) -> Self {
        Self { access, ..self }
    }

    /// With `false` the store starts no thread: futures and the drain move only in
    /// [`Store::step`](crate::store::Store::step).
    pub fn worker(self, worker: bool) -> Self {
        Self { worker, ..self }
    }

    /// Opens a store that would be refused as `Unvouched`, and undoes what its log still shows.
    pub fn accept_unvouched(self, accept_unvouched: bool) -> Self {
        Self { accept_unvouched, ..self }
    }

    /// Runs the store on another disk.
    #[cfg(feature = "unstable-disk")]
    #[doc(hidden)]
    pub fn disk(self, disk: Arc<dyn Disk>) -> Self {
        Self { disk, ..self }
    }

    /// Sizes a new store, so that a small test reaches every limit.
    #[cfg(feature = "unstable-disk")]
    #[doc(hidden)]
    pub fn geometry(self, geometry: Geometry) -> Self {
        Self { geometry, ..self }
    }
}
