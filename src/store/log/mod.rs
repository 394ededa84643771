//! The log: records in segments, and making them durable. It does not know what a record means.

mod erasing;
mod file;
mod geometry;
mod mappings;
mod segments;

pub(crate) use file::{FILE, KIND_NEXT_SEGMENT, Log, Mode, Segment, control_record, stride_of};
pub use geometry::{Geometry, MAX_TRANSACTIONS};
pub(crate) use segments::{MAX_EXTENTS, Placing, Segments, Space};
