//! Futures, the threads that run them, and the drain.

mod drain;
mod queue;
mod task;

pub(crate) use drain::{Drain, Progress, drain, drain_step, undo};
pub(crate) use queue::Queue;
pub use task::Task;
