//! Building a new file in the hold, and planning its move to its name.

use smallvec::smallvec;
use xxhash_rust::xxh3::xxh3_64;

use super::operation::Operation;
use super::planner::{Attributes, Planner, Staged};
use super::step::{Action, Keys, Step, move_error};
use super::values::{CAPABILITIES, creation_mode};
use crate::files::evidence::{Stamp, fingerprint};
use crate::files::hold::{Held, Unlogged};
use crate::files::paths::keys;
use crate::files::paths::resolve::{Found, Stop};
use crate::files::records::inverse::{Identity, Inverse, Likeness};
use crate::files::records::payload::{self, ANYONES, EVIDENCE, STAMPED};
use crate::files::root::Root;
use crate::os::disk::{Change, Errno, Io, Open, Stat};
use crate::os::error::Result;
use crate::os::file::File;
use crate::store::face::Family;

pub(super) const ACCESS_ACL: &[u8] = b"system.posix_acl_access";

/// Makes a file in an entry's directory, so that it inherits that one's group and default ACL, and
/// gives it a name in the hold.
pub(super) fn make_in_hold(root: &Root, found: &Found, held: &Held, mode: u32) -> Io<File> {
    let (disk, hold, name) = (&root.disk, held.directory.fd, held.name());
    match File::open(disk, found.parent.fd, b"", Open::Unnamed(mode)) {
        // An overlay before Linux 6.10 has no unnamed files.
        Err(Errno::OPNOTSUPP) => File::open(disk, hold, name, Open::Create),
        file => file
            .and_then(|file| disk.change(hold, name, Change::LinkTo(file.fd, b"")).map(|()| file)),
    }
}

/// New contents do not keep capabilities, as after any write. The ACL goes last, since it may
/// take away the permission that setting the others needs.
pub(super) fn attributes_to_keep(root: &Root, found: &Found) -> Io<Attributes> {
    let (disk, dir, name) = (&root.disk, found.parent.fd, found.name());
    let names = match found.stat.map(|_| disk.xattr(dir, name, None)) {
        None | Some(Err(Errno::OPNOTSUPP)) => return Ok(Attributes::new()),
        Some(names) => names?,
    };
    let mut attributes = Attributes::new();
    for attribute in names
        .split(|&byte| byte == 0)
        .filter(|&attribute| !attribute.is_empty() && attribute != CAPABILITIES)
    {
        match disk.xattr(dir, name, Some(attribute)) {
            Err(Errno::NODATA) => {}
            value => attributes.push((attribute.to_vec(), value?)),
        }
    }
    attributes.sort_by_key(|(attribute, _)| attribute == ACCESS_ACL);
    Ok(attributes)
}

/// Gives a new file the owner and attributes of the one that it replaces.
pub(super) fn take_after(
    root: &Root,
    old: &Stat,
    attributes: &Attributes,
    file: &File,
    new: &Stat,
) -> Io<()> {
    let change = |change| root.disk.change(file.fd, b"", change);
    if (old.uid, old.gid) != (new.uid, new.gid) {
        change(Change::Owner(old.uid, old.gid))?;
    }
    match change(Change::RemoveXattr(ACCESS_ACL)) {
        Ok(()) | Err(Errno::NODATA | Errno::OPNOTSUPP) => {}
        failed => failed?,
    }
    attributes.iter().try_for_each(|(name, value)| change(Change::SetXattr(name, value)))
}

impl<'r> Planner<'_, 'r, '_> {
    pub fn place_staged(&mut self, mut found: Found) -> Result<(), Stop> {
        let mut old = found.stat.map(|_| self.claim(&mut found)).transpose()?;
        // The new file takes after the old one as the batch's earlier operations leave it.
        if old.is_some_and(|(_, key)| self.guard.round.touches(key)) {
            return Err(Stop::Round);
        }
        // A new inode may have the number, and so the key, of one that a power cut took.
        self.plan.staged.as_ref().map_or(Ok(false), |staged| self.guard.check(staged.key))?;
        let Some(staged) = self.take_staged(&found)? else {
            self.plan.to_stage = Some(found);
            return Err(Stop::Stage);
        };
        let (places, mut keys): (_, Keys) =
            ([staged.file.held.place(), found.place()], smallvec![found.name_key(), staged.key]);
        keys.extend(old.map(|(_, key)| key));
        let is_in_tree = self.session.is_in_published_tree(&found);
        if let Some((old, key)) = &mut old
            && !is_in_tree
            && self.was_just_placed(&found, *key)?
        {
            (old.is_new, keys) = (true, smallvec![staged.key, keys::successor(*key)]);
        }
        let inverse = old.zip(found.stat).map_or(
            Inverse::Move(places, staged.identity),
            |((old, _), stat)| {
                Inverse::Exchange(
                    places,
                    [staged.identity, old],
                    Likeness::of(&stat, staged.contents_hash),
                )
            },
        );
        let flags = self.session.evidence_for(staged.key, staged.evidence);
        self.plan.step = Some(Step { flags, ..Step::new(keys, inverse, Action::Move) });
        self.plan.staged = Some(staged);
        self.plan.touched.push(found);
        Ok(())
    }

    /// Whether the transaction made this file, and nothing has happened to it but getting this name.
    fn was_just_placed(&self, found: &Found, key: u64) -> Result<bool> {
        let (store, xid) = (&self.root.store, self.guard.writer.xid());
        let is_own = |key| store.owner(key, Some(xid)).map(|owner| owner.is_some());
        let [share, duty] = keys::stakes(key, xid);
        if !is_own(key)? || is_own(share)? || is_own(duty)? {
            return Ok(false);
        }
        let mut buffer = std::vec::Vec::new();
        let newest = store.reader(xid).on_key(key, Family::Files, false, &mut buffer)?;
        let Some(newest) = newest else { return Ok(false) };
        let inverse = payload::decode(&newest)?;
        let is_unchanged = |stat: &Stat| match newest.offset() & EVIDENCE {
            ANYONES => true,
            STAMPED => Stamp::of(self.root, xid).is_on(stat),
            logged => logged == fingerprint(stat),
        };
        let is_this = |placed: &Identity| {
            found.stat.is_some_and(|stat| placed.may_be(&stat) && is_unchanged(&stat))
        };
        Ok(inverse.placed().is_some_and(is_this) && inverse.path() == found.path)
    }

    /// The staged file, unless what it took after has changed. No key was held while it was built.
    fn take_staged(&mut self, found: &Found) -> Result<Option<Staged<'r>>, Stop> {
        let Some(staged) = &self.plan.staged else { return Ok(None) };
        let is_current = staged.built_for == (found.parent.key, found.stat)
            && (staged.releases == self.root.store.releases()
                || staged.attributes == attributes_to_keep(self.root, found)?);
        Ok(self.plan.staged.take().filter(|_| is_current))
    }

    /// Builds the file that `Stop::Stage` asked for.
    pub fn stage(&mut self, operation: &Operation<'_>) -> Result<()> {
        let (Some(found), Operation::Create { data, .. } | Operation::Replace { data, .. }) =
            (self.plan.to_stage.take(), operation)
        else {
            return Ok(());
        };
        let mode = if let Operation::Create { mode, .. } = *operation {
            creation_mode(mode)?
        } else {
            found.stat.map(|stat| stat.mode)
        };
        let (root, file) = (self.root, Unlogged::new(self.root, self.new_held()?));
        let (disk, name) = (&root.disk, file.held.name());
        let releases = root.store.releases();
        let attributes = match attributes_to_keep(self.root, &found) {
            // Another transaction has just moved it, which planning again will find.
            Err(Errno::NOENT) if disk.stat(found.parent.fd, found.name()).is_err() => return Ok(()),
            attributes => attributes.map_err(move_error)?,
        };
        let stamp = Stamp::of(root, self.guard.writer.xid());
        let build = || -> Io<(Identity, Stat)> {
            let file = make_in_hold(root, &found, &file.held, mode.map_or(0o666, |_| 0o600))?;
            disk.write(file.fd, 0, data)?;
            // Or another program's write within the clock's tick would not show.
            let stat = stamp.put((file.fd, b""), &disk.stat(file.fd, b"")?)?;
            found.stat.map_or(Ok(()), |old| take_after(root, &old, &attributes, &file, &stat))?;
            mode.map_or(Ok(()), |mode| disk.change(file.fd, b"", Change::Mode(mode)))?;
            Ok((Identity::of(&**disk, file.fd, b"", &stat), stat))
        };
        let (mut identity, stat) = build().map_err(move_error)?;
        identity.is_new = true;
        self.session.unsynced.add(root, &file.held.directory, name, &stat)?;
        // An empty file is there to be written, which then needs no record.
        let awaits_writes = data.is_empty() && found.stat.is_none() && stamp.fits(&stat);
        self.plan.staged = Some(Staged {
            file,
            identity,
            key: keys::inode(root, &stat),
            evidence: if awaits_writes { STAMPED } else { fingerprint(&stat) },
            contents_hash: found.stat.map_or(0, |_| xxh3_64(data)),
            built_for: (found.parent.key, found.stat),
            attributes,
            releases,
        });
        Ok(())
    }
}
