//! The commands that change nothing.

use rescind::store::{Access, Durability, Phase, Unfinished};
use serde_json::{Value, json};

use crate::arguments::Root;
use crate::output::{Outcome, Output, add_bytes, counted, quoted};

fn describe(transaction: &Unfinished) -> (String, Value) {
    let Unfinished { xid, records, is_stuck, .. } = *transaction;
    let phase = match transaction.phase {
        Phase::Open => "open",
        Phase::Prepared => "prepared",
        _ => "aborted",
    };
    let mut json = json!({ "xid": xid, "phase": phase, "records": records, "is_stuck": is_stuck });
    add_bytes(&mut json, "gid", transaction.gid.as_deref());
    let gid =
        transaction.gid.as_deref().map(|gid| format!(" as {}", quoted(gid))).unwrap_or_default();
    let stuck = if is_stuck { ", stuck: `rescind recover` says why" } else { "" };
    (format!("transaction {xid}: {phase}{gid}, {}{stuck}", counted(records, "record")), json)
}

pub fn status(out: &mut Output, root: &Root) -> Outcome {
    let store = root.open(Access::Inspect, false)?;
    let (counters, durability) = (
        store.counters()?,
        if store.durability() == Durability::Power { "power" } else { "process" },
    );
    let (lines, transactions): (Vec<String>, Vec<Value>) =
        store.unfinished()?.iter().map(describe).unzip();
    let summary = format!(
        "{durability} durability, {} of log, {}, {}",
        indicatif::HumanBytes(counters.log_bytes),
        counted(lines.len() as u64, "unfinished transaction"),
        counted(counters.pending_records, "pending record"),
    );
    let json = json!({
        "durability": durability,
        "pending_records": counters.pending_records,
        "applied_records": counters.applied_records,
        "skipped_records": counters.skipped_records,
        "appended_bytes": counters.appended_bytes,
        "log_bytes": counters.log_bytes,
        "syncs": counters.syncs,
        "transactions": transactions,
    });
    out.print([vec![summary], lines].concat().join("\n"), &json)
}

pub fn prepared(out: &mut Output, root: &Root) -> Outcome {
    let unfinished = root.open(Access::Inspect, false)?.unfinished()?;
    let mut prepared =
        unfinished.iter().filter(|transaction| transaction.phase == Phase::Prepared).map(describe);
    prepared.try_for_each(|(line, json)| out.print(line, &json))
}

pub fn dump(out: &mut Output, root: &Root, xid: u64) -> Outcome {
    let mut printed = Ok(());
    root.open(Access::Inspect, false)?.dump(xid, |found| {
        let (record, what) = (&found.record, found.what);
        let (position, payload_bytes) = (record.position(), record.payload().len());
        // As text, since a key may be too large for a JSON reader's numbers.
        let keys: Vec<String> = record.keys().iter().map(u64::to_string).collect();
        let mut json = json!({ "position": position, "kind": record.kind(), "what": what, "keys": keys, "payload_bytes": payload_bytes });
        add_bytes(&mut json, "path", found.path.as_deref());
        let subject = found.path.as_deref().map_or_else(|| format!("key {}", keys.join(", ")), quoted);
        printed = out.print(format_args!("{position}: {what} {subject}, {payload_bytes} bytes"), &json);
        printed.is_ok()
    })?;
    printed
}

pub fn verify(out: &mut Output, root: &Root) -> Outcome {
    let records = root.open(Access::Inspect, false)?.verify()?;
    out.print(
        format_args!("no damage in {}", counted(records, "record")),
        &json!({ "verified_records": records }),
    )
}
