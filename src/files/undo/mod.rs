//! Taking file operations back.

mod abandon;
pub(super) mod restore;
pub(super) mod settle;
pub(super) mod undoer;
