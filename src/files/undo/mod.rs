//! Taking file operations back.

mod abandon;
pub(crate) mod detours;
pub(crate) mod restore;
pub(crate) mod settle;
pub(crate) mod undoer;
