//! The commands that recover and decide.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use indicatif::{ProgressBar, ProgressStyle};
use rescind::ErrorKind;
use rescind::store::{Access, Recovery, Result, Store};
use serde_json::json;

use crate::arguments::Root;
use crate::output::{Outcome, Output, add_bytes, counted, quoted};

const STEP_RECORDS: usize = 1024;

/// Drains with a progress bar, which shows only on a terminal.
fn drain(store: &Store) -> Result<()> {
    let pending = store.counters()?.pending_records;
    let style = ProgressStyle::with_template(
        "undoing {wide_bar} {human_pos}/{human_len} records, {eta} left",
    );
    let bar = ProgressBar::new(pending)
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
    while store.step(STEP_RECORDS)? {
        bar.set_position(pending.saturating_sub(store.counters()?.pending_records));
    }
    bar.finish_and_clear();
    match store.drain() {
        Err(error) if error.kind() == ErrorKind::UndoPending => Ok(()),
        result => result,
    }
}

fn describe(found: &Recovery) -> String {
    format!(
        "replayed {}{}{}; {} with {}; {}",
        counted(found.replayed_records, "record"),
        if found.after_restart { " after a restart" } else { "" },
        if found.rebuilt_index { " and rebuilt the index" } else { "" },
        counted(found.aborted_transactions, "aborted transaction"),
        counted(found.pending_records, "pending record"),
        counted(found.prepared_transactions, "prepared transaction"),
    )
}

pub fn recover(out: &mut Output, root: &Root, accept_unvouched: bool, wait: bool) -> Outcome {
    let store = root.open(Access::Existing, accept_unvouched)?;
    let (found, before) = (store.recovery(), store.counters()?);
    if wait {
        drain(&store)?;
        // Only to build a stale index again. Damage that no undo has met is for `verify` to report.
        let _ = store.verify();
    }
    let after = store.counters()?;
    store.close()?;
    let (applied, left) = (after.applied_records - before.applied_records, after.pending_records);
    let rest = match left {
        0 => String::new(),
        _ if wait => format!("; {left} left for the program that wrote them"),
        _ => format!("; {left} still pending"),
    };
    let json = json!({
        "replayed_records": found.replayed_records,
        "aborted_transactions": found.aborted_transactions,
        "prepared_transactions": found.prepared_transactions,
        "after_restart": found.after_restart,
        "rebuilt_index": found.rebuilt_index,
        "applied_records": applied,
        "pending_records": left,
    });
    out.print(
        format_args!("{}\nundid {}{rest}", describe(&found), counted(applied, "record")),
        &json,
    )
}

pub fn commit(out: &mut Output, root: &Root, gid: &[u8]) -> Outcome {
    let store = root.open(Access::Existing, false)?;
    store.commit_prepared(gid)?;
    decided(out, store, "committed", gid)
}

pub fn rollback(out: &mut Output, root: &Root, gid: &[u8], wait: bool) -> Outcome {
    let store = root.open(Access::Existing, false)?;
    match store.rollback_prepared(gid, wait) {
        Err(error) if error.kind() == ErrorKind::UndoPending => {}
        result => result?,
    }
    decided(out, store, "rolled back", gid)
}

fn decided(out: &mut Output, store: Store, outcome: &str, gid: &[u8]) -> Outcome {
    store.close()?;
    let mut json = json!({ "outcome": outcome });
    add_bytes(&mut json, "gid", Some(gid));
    out.print(format_args!("{outcome} {}", quoted(gid)), &json)
}

pub fn abandon(out: &mut Output, root: &Root, path: &Path) -> Outcome {
    let store = root.open(Access::Existing, false)?;
    let kept = store.abandon(path)?;
    store.close()?;
    let path = path.as_os_str().as_bytes();
    let notes: String =
        kept.iter().map(|original| format!("\nkept an original as {original:?}")).collect();
    let mut json = json!({ "kept": kept.iter().map(|original| original.to_string_lossy()).collect::<Vec<_>>() });
    add_bytes(&mut json, "path", Some(path));
    out.print(format_args!("abandoned the undo of {}{notes}", quoted(path)), &json)
}
