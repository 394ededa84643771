//! Doing file operations: planning each into steps, logging those, and carrying them out.

pub(crate) mod batch;
mod claims;
mod names;
pub(crate) mod operation;
pub(crate) mod planner;
mod publishing;
pub(crate) mod round;
pub(crate) mod session;
mod staging;
mod step;
mod values;
