//! Who has a stake in a paged file, and so whether its guard may be joined, believed or lifted.
//! 1. A guard goes up only after a duty with its token is durable, and one stays pending until the
//!    guard is durably down. So a guard with no duty is that of a copy.
//! 2. Whoever gives up a share then looks for others, under the latch, and the last lifts the guard.

use std::vec::Vec;

use super::aside;
use super::file::PagedFile;
use super::record::{Paged, Token};
use crate::files::copies::origin::Site;
use crate::files::evidence::Doubt;
use crate::files::paths::keys;
use crate::files::records::inverse::Inverse;
use crate::files::records::payload;
use crate::os::error::Result;
use crate::store::face::{Family, Owner, Stage};

/// The newest pending record that a transaction has on a key, or its oldest.
pub(crate) fn pending<'b>(
    site: Site<'_>,
    (owner, key): (Owner, u64),
    is_oldest: bool,
    buffer: &'b mut Vec<u64>,
) -> Result<Option<Paged<'b>>> {
    let record = site.root.store.reader(owner.xid).on_key(key, Family::Files, is_oldest, buffer)?;
    Ok(match record.map(|record| payload::decode(&record)).transpose()? {
        Some(Inverse::Paged(paged)) => Some(paged),
        _ => None,
    })
}

#[derive(Default)]
pub(crate) struct Survey {
    /// The token in the file.
    pub raised: Option<Token>,
    /// That of an open transaction that is about to raise the guard.
    pub promised: Option<Token>,
    /// A duty with the file's token is pending.
    pub is_vouched_for: bool,
    pub is_set_aside: bool,
    /// A stake that must go first: it is for other pages, or for what the file held before.
    pub obstacle: Option<(Owner, u64)>,
}

fn stages(site: Site<'_>, file: &PagedFile) -> Result<Vec<(u64, Stage)>> {
    let store = &site.root.store;
    if store.may_be_announced(keys::any_share(file.key)) { store.stages() } else { Ok(Vec::new()) }
}

/// The caller holds the latch.
pub(crate) fn survey(site: Site<'_>, file: &PagedFile) -> Result<Survey> {
    let start = file.start()?;
    start.as_ref().map_or(Ok(()), |start| start.check_size())?;
    let (raised, mut buffer) = (start.and_then(|start| start.token()), Vec::new());
    let is_set_aside = raised.map_or(Ok(false), |token| aside::exists(site.root, &token))?;
    loop {
        let (releases, mut survey) =
            (site.root.store.releases(), Survey { raised, is_set_aside, ..Survey::default() });
        // One that has committed has passed its duty on, and needs no sync here.
        for (xid, stage) in
            stages(site, file)?.into_iter().filter(|found| found.1 != Stage::COMMITTED)
        {
            for (key, is_share) in keys::stakes(file.key, xid).into_iter().zip([true, false]) {
                let Some(held @ (owner, _)) = site.owner(key, None)? else { continue };
                let Some(paged) = pending(site, held, false, &mut buffer)? else { continue };
                let is_current = raised
                    .map_or(stage == Stage::OPEN && !owner.is_aborted, |token| {
                        token == paged.token
                    });
                let doubt = Doubt { root: site.root, xid, is_copy: paged.file_key != file.key };
                let is_stale = is_share
                    && paged.shape == file.shape
                    && match file.shape.guard {
                        Some(_) => !is_current,
                        None => owner.is_aborted && file.is_overwritten(doubt, &paged.token)?,
                    };
                if paged.shape != file.shape || is_stale || is_set_aside {
                    survey.obstacle.get_or_insert((owner, key));
                } else if is_share {
                    survey.promised = Some(paged.token);
                } else {
                    survey.is_vouched_for |= raised == Some(paged.token);
                }
            }
        }
        // A commit may have passed its duty to a transaction that was not yet listed.
        if raised.is_none() || survey.is_vouched_for || site.root.store.releases() == releases {
            return Ok(survey);
        }
    }
}

/// Lifts the guard, not yet durably, unless that is another's to do. Says whether it was not.
pub(crate) fn lift_if_last(site: Site<'_>, file: &PagedFile, token: &Token) -> Result<bool> {
    let _latch = site.root.store.latch(file.key)?;
    for (xid, _) in stages(site, file)? {
        let Some(held) = site.owner(keys::share(file.key, xid), None)? else { continue };
        if pending(site, held, false, &mut Vec::new())?.is_some_and(|other| other.token == *token) {
            return Ok(false);
        }
    }
    if aside::exists(site.root, token)? { Ok(false) } else { file.lift(token).map(|()| true) }
}
