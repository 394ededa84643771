//! What a transaction keeps from one write of a page to the next, and does about it when it ends.

use std::boxed::Box;
use std::sync::Arc;
use std::vec::Vec;

use super::changes::Changes;
use super::duty::{Duties, log_unwatched};
use super::record::{Part, Shape};
use super::writing::{self, Writing};
use crate::ErrorKind;
use crate::files::copies::origin::Site;
use crate::files::operations::round::Work;
use crate::files::paths::directories::Directories;
use crate::files::paths::keys;
use crate::files::root::Root;
use crate::os::error::{Error, Result};
use crate::store::face::{Decision, Writer};

#[derive(Default)]
pub(crate) struct PageSession {
    changed: Vec<Changes>,
    page: Vec<u8>,
}

impl PageSession {
    /// Gives the transaction a share in the file at a path, and lets it work there.
    pub(super) fn change(
        &mut self,
        work: &mut Work<'_>,
        (given, shape): (&Arc<[u8]>, Shape),
        change: impl FnOnce(&mut Writing<'_, '_>) -> Result<()>,
    ) -> Result<()> {
        let Self { changed, page } = self;
        let is_current = |changes: &Changes| {
            changes.is_shared && changes.given == *given && changes.file.shape == shape
        };
        let at = match changed.iter().rposition(is_current) {
            Some(at) => at,
            None => {
                let new = writing::share(work, given, shape)?;
                // It may have been changed before, or under another name.
                if let Some(at) = changed.iter().position(|old| old.file.key == new.file.key) {
                    changed[at].make_durable(work.site.root).inspect_err(|_| work.writer.doom())?;
                    changed.swap_remove(at);
                }
                changed.push(new);
                changed.len() - 1
            }
        };
        change(&mut Writing { work, changes: &mut changed[at], page })
    }

    /// What the session knows of its files holds only until something else changes them.
    pub fn forget_shares(&mut self, root: &Root) -> Result<()> {
        for changes in &mut self.changed {
            changes.make_durable(root)?;
            changes.is_shared = false;
        }
        Ok(())
    }

    /// Makes the pages durable, and passes the duties on: to `duties`, or to the prepared transaction.
    pub fn decide(
        &mut self,
        (site, writer): (Site<'_>, &mut Writer),
        decision: Decision,
        duties: &mut Option<Box<Duties>>,
    ) -> Result<()> {
        let root = site.root;
        self.changed.iter_mut().try_for_each(|changes| changes.make_durable(root))?;
        for changes in self.changed.iter_mut().filter(|each| each.file.shape.guard.is_some()) {
            // A prepared share in a file without its guard would be taken for a replaced file's.
            if matches!(decision, Decision::Prepare) && !changes.is_raised {
                let share = keys::share(changes.file.key, writer.xid());
                if site.owner(share, None)?.is_some_and(|held| !held.0.is_aborted) {
                    changes.open_the_way(root)?;
                }
            }
            if !changes.is_shared && changes.file.answers_to(root, &changes.token)? {
                check_in_place(root, changes)?;
            }
            let duty = changes.record(Part::Duty);
            match decision {
                Decision::Commit => Duties::take_on(duties, root, &changes.file, duty)?,
                Decision::Prepare if writer.has_declared() => {
                    log_unwatched(writer, duty).and_then(|()| root.store.flush(root.store.end()))?
                }
                Decision::Prepare => log_unwatched(writer, duty)?,
            }
        }
        Ok(())
    }
}

/// After a crash, only the path in its duty would lead to the file.
fn check_in_place(root: &Root, changes: &Changes) -> Result<()> {
    let there = Directories::default().stat(root, &changes.path);
    if there.is_ok_and(|stat| changes.file.descriptor.identity.may_be(&stat)) {
        return Ok(());
    }
    let cause = "a transaction cannot move or remove a guarded file after changing its pages";
    Err(Error::new(ErrorKind::State, cause).in_file(&changes.path))
}
