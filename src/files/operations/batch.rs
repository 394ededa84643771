//! A batch of operations: each is planned, and logged into a round, until that must be carried out.

use std::os::unix::ffi::OsStrExt;

use super::operation::Operation;
use super::planner::{Guard, Plan, Planner};
use super::round::{Round, Work};
use super::step::{Action, Step};
use crate::ErrorKind;
use crate::files::moved_in;
use crate::files::paths::resolve::Stop;
use crate::files::records::inverse::Inverse;
use crate::files::undo::undoer;
use crate::files::unsynced::BULK;
use crate::os::error::Result;
use crate::os::patience;
use crate::store::face::Family;

/// Does the operations, or stops at one that fails. The caller then takes back the others.
pub(crate) fn run(work: &mut Work<'_>, operations: &[Operation<'_>]) -> Result<()> {
    work.session.unsynced.in_bulk = operations.len() >= BULK;
    let mut round = Round::new(operations.len() == 1);
    let added = operations.iter().enumerate().try_for_each(|(index, operation)| {
        patience::working(1 + (operation.data_bytes() >> 16));
        work.session.last_made.take_if(|_| !matches!(operation, Operation::Mkdir { .. }));
        let added = add_operation(work, &mut round, operation, index);
        work.writer.leave_line();
        added.map_err(|error| error.in_operation(index))?;
        round.finish_if_full(work)
    });
    work.session.last_made = None;
    let done = added.and_then(|()| round.finish(work));
    done.map_err(|error| match error.operation().and_then(|index| operations.get(index)) {
        Some(operation) => error.in_file(operation.path().as_os_str().as_bytes()),
        None => error,
    })
}

/// Plans one step that is no operation, carries it out, and gives what the last planning gave.
pub(crate) fn run_one<T>(
    work: &mut Work<'_>,
    mut plan: impl FnMut(&mut Planner<'_, '_, '_>) -> Result<T, Stop>,
) -> Result<T> {
    let (mut round, mut planned) = (Round::new(true), None);
    let added = add(work, &mut round, None, 0, &mut |planner| {
        plan(planner).map(|last| planned = Some(last))
    });
    work.writer.leave_line();
    added.and_then(|()| round.finish(work))?;
    planned.ok_or_else(|| ErrorKind::Internal.into())
}

fn add_operation<'a>(
    work: &mut Work<'_>,
    round: &mut Round<'a>,
    operation: &Operation<'a>,
    index: usize,
) -> Result<()> {
    let Operation::Publish { staged } = operation else {
        return add(work, round, Some(operation), index, &mut |planner| {
            plan_operation(planner, operation)
        });
    };
    let (staging, identity) = work.seal(staged)?;
    let added = add(work, round, None, index, &mut |planner| planner.publish(&staging, identity));
    added.and_then(|()| round.finish(work)).map_err(|error| error.in_file(&staging.target))?;
    let held = &staging.held;
    if staging.is_directory {
        work.session.published.logged(work.writer.head(Family::Files)?);
    } else if moved_in::remove_note(work.site.root, held.directory.fd, held.name())? {
        work.session.hold.notes -= 1;
    }
    Ok(())
}

/// Plans a step into the round. `operation` has the contents of any file that it needs.
fn add<'a>(
    work: &mut Work<'_>,
    round: &mut Round<'a>,
    operation: Option<&Operation<'a>>,
    index: usize,
    plan_step: &mut impl FnMut(&mut Planner<'_, '_, 'a>) -> Result<(), Stop>,
) -> Result<()> {
    let (site, mut plan, mut has_synced) = (work.site, Plan::default(), false);
    loop {
        if round.is_empty() {
            work.sync_names()?;
        }
        plan = Plan { staged: plan.staged.take(), ..Plan::default() };
        work.writer.start_watch();
        let guard = Guard { site, writer: work.writer, round };
        let mut planner =
            Planner { root: site.root, guard, session: work.session, plan: &mut plan };
        let mut planned = plan_step(&mut planner);
        if let (Err(Stop::Stage), Some(operation)) = (&planned, operation) {
            match planner.stage(operation) {
                Err(error) if error.kind() == ErrorKind::Io => planned = Err(Stop::Failed(error)),
                built => built?,
            }
        }
        match (planned, plan.step.take()) {
            (Err(Stop::Settle(key)), _) => undoer::settle(site, key)?,
            (Err(Stop::Wait(blocked)), _) => work.writer.wait(&blocked)?,
            (Err(Stop::Stage), _) => {}
            _ if work.writer.is_watch_broken() => {}
            (Ok(()), None) => return Ok(()),
            (Ok(()), Some(step)) if !has_synced && exchanges_own_work(work, &step)? => {
                round.finish(work)?;
                work.session.unsynced.sync(site.root)?;
                has_synced = true;
            }
            (Ok(()), Some(step)) if !round.must_finish_for(&step) => {
                let (start, step) = (site.root.store.end(), Step { operation: index, ..step });
                let logged = round.take(work, &plan.touched, step);
                // After a failure, the record may be in the log all the same.
                if logged.as_ref().map_or(site.root.store.end() != start, |&is_logged| is_logged) {
                    plan.link
                        .take()
                        .into_iter()
                        .chain(plan.staged.take().map(|staged| staged.file))
                        .for_each(|new| new.keep());
                }
                if logged? && !plan.is_preliminary {
                    // So that a row of nested directories takes time in proportion to its length.
                    if let Some(Operation::Mkdir { .. }) = operation {
                        work.session.last_made = plan.touched.pop();
                    }
                    return Ok(());
                }
                if plan.is_preliminary {
                    round.finish(work)?;
                }
            }
            (Err(Stop::Failed(error)), _) if round.is_empty() => return Err(error),
            // The failure may be one that the waiting changes cure, or that one of them precedes.
            (Ok(()) | Err(Stop::Round | Stop::Failed(_)), _) => round.finish(work)?,
        }
    }
}

/// An exchange's record describes its two files, so earlier changes to them must be on the disk.
fn exchanges_own_work(work: &Work<'_>, step: &Step<'_>) -> Result<bool> {
    let root = work.site.root;
    let is_exchange = root.is_power && matches!(step.inverse()?, Inverse::Exchange(..));
    if is_exchange && step.inverse()?.replaces_again() {
        return Ok(true);
    }
    for &key in step.keys.iter().filter(|_| is_exchange) {
        if root.store.owner(key, Some(work.writer.xid()))?.is_some() {
            return Ok(true);
        }
    }
    Ok(false)
}

fn plan_operation<'a>(
    planner: &mut Planner<'_, '_, 'a>,
    operation: &Operation<'a>,
) -> Result<(), Stop> {
    match *operation {
        Operation::Create { path, mode, .. } => planner.create(path, mode),
        Operation::Replace { path, .. } => planner.replace(path),
        Operation::Write { path, offset, data } => planner.change_contents(
            path,
            offset,
            offset.saturating_add(data.len() as u64),
            Action::Write(offset, data),
        ),
        Operation::Truncate { path, size_bytes } => {
            planner.change_contents(path, size_bytes, u64::MAX, Action::Truncate(size_bytes))
        }
        Operation::Chmod { path, mode } => planner.chmod(path, mode),
        Operation::Chown { path, uid, gid } => planner.chown(path, uid, gid),
        Operation::Rename { old, new } => planner.rename(old, new),
        Operation::Unlink { path } => planner.unlink(path),
        Operation::Mkdir { path, mode } => planner.mkdir(path, mode),
        Operation::Rmdir { path } => planner.rmdir(path),
        Operation::Symlink { target, path } => planner.symlink(target, path),
        Operation::Link { existing, path } => planner.link(existing, path),
        Operation::Setxattr { path, name, value } => planner.change_xattr(path, name, Some(value)),
        Operation::Removexattr { path, name } => planner.change_xattr(path, name, None),
        Operation::Publish { .. } => Err(Stop::Failed(ErrorKind::Internal.into())),
        Operation::Rmtree { path } => planner.rmtree(path),
        Operation::Lock { path } => planner.lock(path),
    }
}
