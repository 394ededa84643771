//! What undo must know of a paged file: its descriptor, its guard, and who has a stake in it.
//! [`pages`](crate::pages) does the rest.

pub(crate) mod aside;
pub(crate) mod descriptor;
pub(crate) mod file;
pub(crate) mod stakes;
