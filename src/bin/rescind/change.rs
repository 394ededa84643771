//! The commands that recover and decide.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use rescind::ErrorKind;
use rescind::store::{Access, Phase, Recovery, Result, Store, Unfinished};
use serde_json::json;

use crate::arguments::Name;
use crate::finding::{Site, find_transaction};
use crate::output::{
    Failure, Outcome, Output, add_bytes, add_path, counted, describe_kept, quoted,
};
use crate::signs;
use crate::undoing::{Keeping, Undo, abridged, drain, explain};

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

/// The databases that a stock SQLite may open again, as lines and for the JSON.
fn free_databases(site: &Site) -> Outcome<(Vec<String>, Vec<String>)> {
    let mut freed = signs::take_down_all(&site.root)?;
    if site.given != site.root {
        freed.extend(signs::take_down_all(&site.given)?);
    }
    let describe = |path: &PathBuf| {
        (format!("{path:?} is open to any SQLite again"), path.to_string_lossy().into_owned())
    };
    Ok(freed.iter().map(describe).unzip())
}

pub fn recover(
    out: &mut Output,
    site: &Site,
    accept_unvouched: bool,
    undo: Option<Undo>,
) -> Outcome {
    let store = match site.open(Access::Existing, accept_unvouched) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            let (lines, databases) = free_databases(site)?;
            if lines.is_empty() {
                return Err(error.into());
            }
            return out.print(lines.join("\n"), &json!({ "databases": databases }));
        }
        store => store?,
    };
    let (found, before) = (store.recovery(), store.counters()?);
    let drained = undo.map_or(Ok(()), |undo| drain(&store, undo));
    // A path that is stuck holds up no other.
    let freed = free_databases(site);
    drained.map_err(|error| explain(&store, error))?;
    let (freed_lines, databases) = freed?;
    if undo.is_some() {
        // Only to build a stale index again. Damage that no undo has met is for `verify` to report.
        let _ = store.verify();
    }
    let after = store.counters()?;
    // Listing waits for the trees that were taken back to be sifted.
    let kept = if undo.is_some() { store.kept()? } else { Vec::new() };
    let (kept_lines, kept): (Vec<_>, Vec<_>) = kept.iter().map(describe_kept).unzip();
    store.close()?;
    let (applied, left) = (after.applied_records - before.applied_records, after.pending_records);
    let rest = match left {
        0 => String::new(),
        _ if undo.is_some() => format!("; {left} left for the program that wrote them"),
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
        "kept": kept,
        "databases": databases,
    });
    let summary = format!("{}\nundid {}{rest}", describe(&found), counted(applied, "record"));
    out.print([vec![summary], freed_lines, abridged(kept_lines)].concat().join("\n"), &json)
}

/// The GID to decide by. If there is no such transaction, the store will say so.
fn gid_to_decide(store: &Store, name: &Name) -> Outcome<Vec<u8>> {
    let Some(Unfinished { xid, phase, gid, .. }) = find_transaction(store, name)? else {
        return Ok(name.as_gid());
    };
    let state = match phase {
        Phase::Open => "open, and only its own process can end it",
        _ => "aborted already, and `rescind recover` undoes it",
    };
    gid.ok_or_else(|| {
        Failure::new(
            ErrorKind::NotFound,
            format_args!("transaction {xid} is not prepared: it is {state}"),
        )
    })
}

pub fn commit(out: &mut Output, site: &Site, name: &Name) -> Outcome {
    let store = site.open(Access::Existing, false)?;
    let gid = gid_to_decide(&store, name)?;
    store.commit_prepared(&gid)?;
    decided(out, store, "committed", &gid, None)
}

pub fn rollback(out: &mut Output, site: &Site, name: &Name, undo: Option<Undo>) -> Outcome {
    let store = site.open(Access::Existing, false)?;
    let gid = gid_to_decide(&store, name)?;
    let keeping = undo.map(|_| Keeping::watch(&store)).transpose()?;
    let rolled_back = match store.rollback_prepared(&gid, undo.is_some()) {
        Err(error) if error.kind() == ErrorKind::Unrestored && undo == Some(Undo::SettingAside) => {
            store.set_aside()
        }
        rolled_back => rolled_back,
    };
    match rolled_back {
        Err(error) if error.kind() != ErrorKind::UndoPending => Err(explain(&store, error)),
        _ => decided(out, store, "rolled back", &gid, keeping),
    }
}

fn decided(
    out: &mut Output,
    store: Store,
    outcome: &str,
    gid: &[u8],
    keeping: Option<Keeping>,
) -> Outcome {
    let mut json = json!({ "outcome": outcome });
    add_bytes(&mut json, "gid", Some(gid));
    let kept = keeping.map_or(Ok(Vec::new()), |keeping| keeping.news(&store, &mut json))?;
    store.close()?;
    out.print([vec![format!("{outcome} {}", quoted(gid))], kept].concat().join("\n"), &json)
}

/// Acts on the first meaning of a typed path at which the store finds something.
fn at_first_meaning<T>(
    site: &Site,
    typed: &Path,
    act: impl Fn(&Path) -> Result<T>,
) -> Outcome<(PathBuf, T)> {
    let mut first_error = None;
    for path in site.meanings(typed) {
        match act(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                first_error = first_error.or(Some(error))
            }
            done => return Ok((path, done?)),
        }
    }
    Err(first_error.map_or_else(|| site.outside(typed), Failure::from))
}

pub fn abandon(out: &mut Output, site: &Site, typed: &Path) -> Outcome {
    let store = site.open(Access::Existing, false)?;
    let (path, kept) = at_first_meaning(site, typed, |path| store.abandon(path))?;
    store.close()?;
    let notes: String =
        kept.iter().map(|original| format!("\nkept an original as {original:?}")).collect();
    let mut json = json!({ "kept": kept.iter().map(|original| original.to_string_lossy()).collect::<Vec<_>>() });
    add_path(&mut json, "path", Some(&path));
    out.print(format_args!("abandoned the undo of {path:?}{notes}"), &json)
}

pub fn put_back(out: &mut Output, site: &Site, typed: &Path) -> Outcome {
    let store = site.open(Access::Existing, false)?;
    let (_, paths) = at_first_meaning(site, typed, |path| store.put_back(path))?;
    let kept: BTreeSet<PathBuf> = store.kept()?.into_iter().filter_map(|kept| kept.path).collect();
    store.close()?;
    paths.iter().try_for_each(|path| {
        let is_exchange = kept.contains(path);
        let mut json = json!({ "is_still_kept": is_exchange });
        add_path(&mut json, "path", Some(path));
        let note = if is_exchange { "; another that had this path is kept" } else { "" };
        out.print(format_args!("put back {path:?}{note}"), &json)
    })
}
