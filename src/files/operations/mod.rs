//! Doing file operations: planning each into steps, logging those, and carrying them out.

pub(super) mod batch;
mod names;
pub(super) mod operation;
mod planner;
pub(super) mod round;
pub(super) mod session;
mod staging;
mod step;
mod values;
