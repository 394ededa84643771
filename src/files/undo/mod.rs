//! Taking file operations back.

pub(crate) mod detours;
mod given_up;
mod judge;
mod order;
pub(crate) mod restore;
mod restorer;
mod round;
pub(crate) mod settle;
pub(crate) mod undoer;
