//! `rescind apply`: steps as one transaction, which a check decides.

use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use indicatif::HumanBytes;
use rescind::ErrorKind;
use rescind::store::{Access, Error, Store, Transaction};
use serde_json::{Value, json};

use crate::arguments::{Apply, Step};
use crate::copy::Source;
use crate::finding::{STORE_DIRECTORY, Site};
use crate::neighbours::Neighbours;
use crate::output::{Failure, Outcome, Output, add_bytes, add_path, counted, progress_bar, quoted};
use crate::plan::Plan;
use crate::undoing::{Keeping, Undo, drain, explain};
use crate::{check, signals};

pub fn apply(out: &mut Output, arguments: &Apply) -> Outcome {
    // Another user's store, further up, is not one to work in unasked.
    let site =
        Site::find(&arguments.root, |home| home.uid() == rustix::process::geteuid().as_raw())?;
    if arguments.dry_run {
        return rehearse(out, arguments, &site);
    }
    if !site.has_store() {
        // A mistake is to leave no store behind.
        Plan::new(&site, &arguments.steps)?;
    }
    let store = match site.open(Access::Existing, false) {
        Err(error) if error.kind() == ErrorKind::NotFound => site.open(Access::default(), false),
        store => store,
    }?;
    let keeping = Keeping::watch(&store)?;
    // An earlier run may have been killed. Undo that still fails stops only the steps that meet it.
    match drain(&store, Undo::SettingAside) {
        Err(error) if error.kind() != ErrorKind::Unrestored => return Err(error.into()),
        _ => {}
    }
    let plan = Plan::new(&site, &arguments.steps)?;
    let watched = if arguments.check.is_empty() { &[][..] } else { &plan.steps };
    let neighbours = Neighbours::watch(&site.root, watched);
    signals::catch();
    let transaction = store.begin()?;
    let xid = transaction.xid();
    let outcome = run(arguments, (&site, &store), &plan, transaction, out.is_json)
        .map_err(|failure| neighbours.report(roll_back(&store, xid, &keeping, failure)))?;
    let gid = arguments.prepare.as_ref().map(|gid| gid.as_bytes());
    let mut json = json!({ "outcome": outcome, "xid": xid, "steps": plan.steps.len() });
    add_bytes(&mut json, "gid", gid);
    // The decision stands, whatever fails now.
    let kept = keeping.news(&store, &mut json).unwrap_or_default();
    let _ = store.close();
    let name = gid.map(|gid| format!(" as {}", quoted(gid))).unwrap_or_default();
    let summary = format!("{outcome} {}{name}", counted(plan.steps.len() as u64, "step"));
    out.print([vec![summary], kept].concat().join("\n"), &json)
}

/// After a failure the transaction has been aborted, unless its outcome is unknown.
fn run(
    arguments: &Apply,
    (site, store): (&Site, &Store),
    plan: &Plan<'_>,
    mut transaction: Transaction,
    is_json: bool,
) -> Outcome<&'static str> {
    let gid = arguments.prepare.as_ref().map(|gid| gid.as_bytes());
    let mut work = || {
        transaction.set_timeout(arguments.timeout)?;
        transaction
            .set_label(arguments.label.as_ref().map_or(b"apply", |label| label.as_bytes()))?;
        if let Some(gid) =
            gid.filter(|gid| store.prepared().is_ok_and(|all| all.iter().any(|other| other == gid)))
        {
            let message = format!("a transaction is prepared as {} already", quoted(gid));
            return Err(Failure::new(ErrorKind::DuplicateGid, message));
        }
        for (index, step) in plan.steps.iter().enumerate() {
            let done = take_step(site, &mut transaction, step);
            signals::check()?;
            done.map_err(|failure| {
                failure.with(|refusal| {
                    refusal.message.insert_str(0, &format!("step {} failed: ", index + 1));
                    (refusal.json["reason"], refusal.json["step"]) =
                        (json!("step"), json!(index + 1));
                })
            })?;
        }
        check::run(&arguments.check, is_json)?;
        Ok(gid.map_or(Ok(()), |gid| transaction.prepare(gid))?)
    };
    match work() {
        Ok(()) if gid.is_some() => Ok("prepared"),
        Ok(()) => Ok(transaction.commit().map(|()| "committed")?),
        Err(failure) => {
            let _ = transaction.rollback(false);
            Err(failure)
        }
    }
}

/// Undoes the aborted transaction, and adds to its failure how that went.
fn roll_back(store: &Store, xid: u64, keeping: &Keeping, failure: Failure) -> Failure {
    signals::end_waits_after(signals::count());
    let drained = drain(store, Undo::SettingAside);
    let is_over = || store.unfinished().is_ok_and(|all| all.iter().all(|other| other.xid != xid));
    failure.with(|refusal| {
        let is_unknown = refusal.json["status"] == ErrorKind::OutcomeUnknown as i32;
        let (outcome, words) = match drained {
            _ if is_unknown => {
                ("unknown", "the outcome is unknown until `rescind recover` has run")
            }
            Err(error) if !is_over() => {
                if let Failure::Refused(mut undo) = explain(store, error) {
                    refusal.notes.extend([undo.message].into_iter().chain(undo.notes));
                    refusal.json["stuck"] = undo.json["stuck"].take();
                }
                ("aborted", "aborted, but not all is undone")
            }
            _ => ("rolled back", "rolled back"),
        };
        refusal.message = format!("{words}: {}", refusal.message);
        (refusal.json["outcome"], refusal.json["xid"]) = (json!(outcome), json!(xid));
        refusal.notes.extend(keeping.news(store, &mut refusal.json).unwrap_or_default());
    })
}

fn take_step(site: &Site, transaction: &mut Transaction, step: &Step) -> Outcome {
    match step {
        Step::Put { source, path } => put(site, transaction, source, path),
        Step::Remove { path } => match transaction.unlink(path) {
            Err(error) if error.errno() == Some(libc::EISDIR) => Ok(transaction.rmtree(path)?),
            removed => Ok(removed?),
        },
        Step::Move { old, new } => {
            Ok(with_parents(transaction, new, |transaction| transaction.rename(old, new))?)
        }
    }
}

/// If a directory above `path` is missing, makes it and tries again.
fn with_parents<T>(
    transaction: &mut Transaction,
    path: &Path,
    work: impl Fn(&mut Transaction) -> Result<T, Error>,
) -> Result<T, Error> {
    match work(transaction) {
        Err(error) if error.errno() == Some(libc::ENOENT) => {}
        done => return done,
    }
    let mut parent = PathBuf::new();
    for name in path.parent().into_iter().flatten() {
        parent.push(name);
        match transaction.mkdir(&parent, 0o777) {
            Err(error) if error.errno() != Some(libc::EEXIST) => return Err(error),
            _ => {}
        }
    }
    work(transaction)
}

fn put(site: &Site, transaction: &mut Transaction, source: &Path, path: &Path) -> Outcome {
    let source = Source::survey(source, &site.root.join(STORE_DIRECTORY))?;
    let staged = with_parents(transaction, path, |transaction| {
        if source.is_tree() { transaction.stage(path) } else { transaction.stage_file(path) }
    })?;
    let bar =
        progress_bar("{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left", source.size_bytes());
    bar.set_message(format!("copying {path:?}"));
    let mode = source.copy_to(&staged, &bar)?;
    bar.set_message(format!("syncing {path:?}"));
    transaction.publish(staged)?;
    // It was given a mode that lets it be published, or has taken the old one's.
    if site.root.join(path).metadata().is_ok_and(|now| now.mode() & 0o7777 != mode) {
        transaction.chmod(path, mode)?;
    }
    Ok(())
}

/// `--dry-run`, which opens no store.
fn rehearse(out: &mut Output, arguments: &Apply, site: &Site) -> Outcome {
    let plan = Plan::new(site, &arguments.steps)?;
    for (index, step) in plan.steps.iter().enumerate() {
        let (line, json) = describe(site, step, |path| plan.foresee_after(index, path).is_some())?;
        out.print(line, &json)?;
    }
    let check: Vec<_> = arguments.check.iter().map(|word| quoted(word.as_bytes())).collect();
    let condition =
        if check.is_empty() { String::new() } else { format!(" if {} succeeds", check.join(" ")) };
    let gid = arguments.prepare.as_ref().map(|gid| gid.as_bytes());
    let ending = gid.map_or("commit".into(), |gid| format!("prepare as {}", quoted(gid)));
    let mut json = json!({ "outcome": "dry run", "steps": plan.steps.len() });
    add_bytes(&mut json, "gid", gid);
    out.print(format_args!("would {ending}{condition}; nothing was changed"), &json)
}

fn describe(site: &Site, step: &Step, exists: impl Fn(&Path) -> bool) -> Outcome<(String, Value)> {
    let (kind, origin, path) = match step {
        Step::Put { source, path } => ("put", Some(source), path),
        Step::Remove { path } => ("remove", None, path),
        Step::Move { old, new } => ("move", Some(old), new),
    };
    let mut json = json!({ "step": kind, "exists": exists(path) });
    add_path(&mut json, "source", origin.map(|origin| &**origin));
    add_path(&mut json, "path", Some(path));
    let (whole, over) =
        (site.root.join(path), if exists(path) { ", in the place of what is there" } else { "" });
    let line = match step {
        Step::Put { source: typed, .. } => {
            let source = Source::survey(typed, &site.root.join(STORE_DIRECTORY))?;
            (json["files"], json["size_bytes"]) =
                (json!(source.files()), json!(source.size_bytes()));
            let size =
                format!("{}, {}", counted(source.files(), "file"), HumanBytes(source.size_bytes()));
            format!("would put {typed:?} ({size}) at {whole:?}{over}")
        }
        Step::Remove { .. } => format!("would remove {whole:?}"),
        Step::Move { old, .. } => {
            format!("would move {:?} to {whole:?}{over}", site.root.join(old))
        }
    };
    Ok((line, json))
}
