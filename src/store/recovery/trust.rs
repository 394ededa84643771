//! How much of what the last processes wrote a recovery can believe, and what it can hold them to.

use super::front::Front;
use super::snapshot::{CLOSED, Head, UNSYNCED};
use crate::ErrorKind;
use crate::os::error::{DIRECTORY, Error};

/// What a first open finds beside the log.
pub(super) struct Remains<'a> {
    pub checkpoint: &'a Head,
    pub copies_agree: bool,
    pub hint: Option<&'a Head>,
    pub front: &'a Front,
    /// The position of the newest checkpoint that the index's stamps know of.
    pub stamped: u64,
}

pub(super) struct Trust {
    /// Everything written is still there: this is provably the same mount, and no sync has failed.
    pub everything: bool,
    /// Nothing was synced, and some of it may be gone.
    pub nothing: bool,
    pub is_same_boot: bool,
    pub sync_failed: bool,
    /// The checkpoint is that of a close, and nothing shows a later open.
    pub was_closed: bool,
    /// Nor can there have been one, since it would have begun by writing another.
    pub is_sealed: bool,
    /// The caller accepts whatever is left of the log.
    pub is_lenient: bool,
    /// The log is known to have reached this position.
    pub reaches: u64,
    /// The index has every record before this position.
    pub indexed_to: u64,
}

impl Trust {
    pub fn new(
        remains: &Remains<'_>,
        machine: [u64; 2],
        boot_time: u64,
        accept_unvouched: bool,
    ) -> Self {
        let Remains { checkpoint, hint, front, .. } = *remains;
        let (sync_failed, is_short) = (front.has_failed_sync(), front.shortfall != 0);
        let is_same_mount =
            !machine.contains(&0) && hint.is_some_and(|hint| hint.machine == machine);
        let everything = is_same_mount && !sync_failed && !is_short;
        let nothing = checkpoint.flags & UNSYNCED != 0 && !everything;
        let is_same_boot = (machine[0] != 0 && checkpoint.machine[0] == machine[0])
            || (boot_time != 0 && front.boot_time == boot_time);
        let hinted = hint.map_or(0, |hint| hint.position);
        let was_closed =
            checkpoint.flags & CLOSED != 0 && remains.copies_agree && hinted <= checkpoint.position;

        // At `power` durability only a synced position is owed, unless nothing can have been lost.
        let written = if everything || nothing { [front.end, hinted] } else { [0; 2] };
        let synced = if front.is_power() { front.synced } else { 0 };
        // The start of a segment may be where a checkpoint that was never finished had jumped to.
        let is_reached =
            |position: &u64| !position.is_multiple_of(checkpoint.geometry.segment_bytes.into());
        let known = written.into_iter().chain([synced, remains.stamped, front.shortfall]);
        Self {
            everything,
            nothing,
            is_same_boot,
            sync_failed,
            was_closed,
            is_sealed: was_closed && is_same_boot && checkpoint.machine[1] == 0 && !sync_failed,
            is_lenient: accept_unvouched && (nothing || is_short),
            reaches: known.filter(is_reached).max().unwrap_or(0),
            indexed_to: Some(front.end).filter(|end| everything && is_reached(end)).unwrap_or(0),
        }
    }
}

pub(super) const REMEDY: &str =
    "open it with accept_unvouched, or run `rescind recover --accept-unvouched`";

pub(super) fn unvouched(event: &str) -> Error {
    let cause = std::format!(
        "{event} while the store was in use at process durability, so its log may be incomplete; {REMEDY}"
    );
    Error::new(ErrorKind::Unvouched, cause).in_file(DIRECTORY)
}
