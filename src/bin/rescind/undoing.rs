//! Draining with a progress bar, and saying what got stuck and what was kept.

use std::collections::BTreeSet;
use std::path::PathBuf;

use rescind::ErrorKind;
use rescind::store::{Error, Result, Store};
use serde_json::Value;

use crate::output::{Failure, describe_kept, progress_bar};

const STEP_RECORDS: usize = 1024;
const MOST_LISTED: usize = 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Undo {
    Plain,
    SettingAside,
}

pub fn drain(store: &Store, undo: Undo) -> Result<()> {
    let pending = store.counters()?.pending_records;
    let bar =
        progress_bar("undoing {wide_bar} {human_pos}/{human_len} records, {eta} left", pending);
    while store.step(STEP_RECORDS)? {
        bar.set_position(pending.saturating_sub(store.counters()?.pending_records));
    }
    bar.finish_and_clear();
    match if undo == Undo::SettingAside { store.set_aside() } else { store.drain() } {
        Err(error) if error.kind() == ErrorKind::UndoPending => Ok(()),
        result => result,
    }
}

/// An error names only a few stuck paths, and only those of one transaction.
pub fn explain(store: &Store, error: Error) -> Failure {
    let stuck = (error.kind() == ErrorKind::Unrestored).then(|| store.stuck().ok()).flatten();
    let (stuck, failure) = (stuck.unwrap_or_default(), Failure::from(error));
    if stuck.is_empty() { failure } else { failure.listing_stuck(&stuck) }
}

/// What was kept before a command began its work.
pub struct Keeping(BTreeSet<PathBuf>);

impl Keeping {
    pub fn watch(store: &Store) -> Result<Self> {
        Ok(Self(store.kept()?.into_iter().map(|kept| kept.location).collect()))
    }

    /// A line for each that has been kept since. They are added to the JSON too.
    pub fn news(&self, store: &Store, json: &mut Value) -> Result<Vec<String>> {
        let kept = store.kept()?;
        let new = kept.iter().filter(|kept| !self.0.contains(&kept.location));
        let (lines, objects): (Vec<_>, Vec<_>) = new.map(describe_kept).unzip();
        json["kept"] = objects.into();
        Ok(abridged(lines))
    }
}

/// A health check may leave hundreds of caches, which would bury the outcome.
pub fn abridged(mut kept: Vec<String>) -> Vec<String> {
    if kept.len() > MOST_LISTED + 1 {
        let more = kept.drain(MOST_LISTED..).count();
        kept.push(format!("{more} more are kept: `rescind kept` lists them"));
    }
    kept
}
