//! The commands that change nothing.

use std::time::{SystemTime, UNIX_EPOCH};

use indicatif::{HumanBytes, HumanDuration};
use rescind::ErrorKind;
use rescind::store::{Access, Details, Durability, Phase, Store, Unfinished};
use serde_json::{Value, json};

use crate::arguments::Name;
use crate::finding::{Site, find_transaction};
use crate::output::{
    Failure, Outcome, Output, add_bytes, add_path, counted, describe_kept, describe_stuck, quoted,
};

/// Adds to the JSON what it gives in words.
fn describe_owner(details: &Details, json: &mut Value) -> String {
    let Details { program, process, label, began, held_bytes, log_bytes, .. } = details;
    let age = began.map(|began| SystemTime::now().duration_since(began).unwrap_or_default());
    add_bytes(json, "program", program.as_deref());
    add_bytes(json, "label", label.as_deref());
    json["process"] = json!(process);
    json["began"] = json!(
        began
            .and_then(|began| began.duration_since(UNIX_EPOCH).ok())
            .map(|since| since.as_secs_f64())
    );
    json["age_seconds"] = json!(age.map(|age| age.as_secs_f64()));
    json["held_bytes"] = json!(held_bytes);
    json["log_bytes"] = json!(log_bytes);
    let parts = [
        label.as_deref().map(|label| format!("label {}", quoted(label))),
        program.as_deref().map(|program| format!("program {}", quoted(program))),
        process.map(|process| format!("process {process}")),
        age.map(|age| format!("begun {} ago", HumanDuration(age))),
        Some(format!(
            "holds {} of files and {} of log",
            HumanBytes(*held_bytes),
            HumanBytes(*log_bytes)
        )),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

/// Each unfinished transaction that is `wanted`, with `separator` before its owner.
fn describe(
    store: &Store,
    wanted: impl Fn(&Unfinished) -> bool,
    separator: &str,
) -> Outcome<Vec<(String, Value)>> {
    let mut described = Vec::new();
    for transaction in store.unfinished()?.into_iter().filter(wanted) {
        let Unfinished { xid, records, is_stuck, ref gid, .. } = transaction;
        let details = match store.details(xid) {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            details => details?,
        };
        let phase = match transaction.phase {
            Phase::Open => "open",
            Phase::Prepared => "prepared",
            _ => "aborted",
        };
        let mut json =
            json!({ "xid": xid, "phase": phase, "records": records, "is_stuck": is_stuck });
        add_bytes(&mut json, "gid", gid.as_deref());
        let gid = gid.as_deref().map(|gid| format!(" as {}", quoted(gid))).unwrap_or_default();
        let (records, stuck) = (counted(records, "record"), if is_stuck { ", stuck" } else { "" });
        let owner = describe_owner(&details, &mut json);
        described.push((
            format!("transaction {xid}: {phase}{gid}, {records}{stuck}{separator}{owner}"),
            json,
        ));
    }
    Ok(described)
}

pub fn status(out: &mut Output, site: &Site) -> Outcome {
    let store = site.open(Access::Inspect, false)?;
    let (counters, disk_bytes) = (store.counters()?, store.disk_bytes()?);
    let durability = if store.durability() == Durability::Power { "power" } else { "process" };
    let (lines, transactions): (Vec<_>, Vec<_>) =
        describe(&store, |_| true, "\n  ")?.into_iter().unzip();
    let (stuck_lines, stuck): (Vec<_>, Vec<_>) = store.stuck()?.iter().map(describe_stuck).unzip();
    let (kept_lines, kept): (Vec<_>, Vec<_>) = store.kept()?.iter().map(describe_kept).unzip();
    let summary = format!(
        "{:?}: {durability} durability, {} on disk with {} of log, {}, {}",
        site.root,
        HumanBytes(disk_bytes),
        HumanBytes(counters.log_bytes),
        counted(lines.len() as u64, "unfinished transaction"),
        counted(counters.pending_records, "pending record"),
    );
    let mut json = json!({
        "durability": durability,
        "pending_records": counters.pending_records,
        "applied_records": counters.applied_records,
        "skipped_records": counters.skipped_records,
        "appended_bytes": counters.appended_bytes,
        "log_bytes": counters.log_bytes,
        "syncs": counters.syncs,
        "transactions": transactions,
        "disk_bytes": disk_bytes,
        "stuck": stuck,
        "kept": kept,
    });
    add_path(&mut json, "root", Some(&site.root));
    out.print([vec![summary], lines, stuck_lines, kept_lines].concat().join("\n"), &json)
}

pub fn prepared(out: &mut Output, site: &Site) -> Outcome {
    let store = site.open(Access::Inspect, false)?;
    let prepared = describe(&store, |transaction| transaction.phase == Phase::Prepared, "; ")?;
    prepared.iter().try_for_each(|(line, json)| out.print(line, json))
}

pub fn kept(out: &mut Output, site: &Site) -> Outcome {
    let kept = site.open(Access::Inspect, false)?.kept()?;
    kept.iter().map(describe_kept).try_for_each(|(line, json)| out.print(line, &json))
}

pub fn dump(out: &mut Output, site: &Site, name: &Name) -> Outcome {
    let (store, mut printed) = (site.open(Access::Inspect, false)?, Ok(()));
    let xid = find_transaction(&store, name)?.map(|found| found.xid).or(name.as_xid());
    let unknown = || format!("no transaction is prepared as {}", quoted(&name.as_gid()));
    store.dump(xid.ok_or_else(|| Failure::new(ErrorKind::NotFound, unknown()))?, |found| {
        let (record, what) = (&found.record, found.what);
        let (position, payload_bytes) = (record.position(), record.payload().len());
        // As text, since a key may be too large for a JSON reader's numbers.
        let keys: Vec<String> = record.keys().iter().map(u64::to_string).collect();
        let mut json = json!({ "position": position, "kind": record.kind(), "what": what, "keys": keys, "payload_bytes": payload_bytes, "held_bytes": found.held_bytes });
        add_bytes(&mut json, "path", found.path.as_deref());
        let subject = found.path.as_deref().map_or_else(|| format!("key {}", keys.join(", ")), quoted);
        let held = if found.held_bytes == 0 { String::new() } else { format!(", holds {}", HumanBytes(found.held_bytes)) };
        printed = out.print(format_args!("{position}: {what} {subject}, {payload_bytes} bytes of log{held}"), &json);
        printed.is_ok()
    })?;
    printed
}

pub fn verify(out: &mut Output, site: &Site) -> Outcome {
    let records = site.open(Access::Inspect, false)?.verify()?;
    out.print(
        format_args!("no damage in {}", counted(records, "record")),
        &json!({ "verified_records": records }),
    )
}
