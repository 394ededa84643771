//! `apply`'s steps with their paths worked out, and checked against what earlier steps will leave.

use std::fs::Metadata;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rescind::ErrorKind;
use rustix::io::Errno;

use crate::arguments::Step;
use crate::finding::{STORE_DIRECTORY, Site, is_dotted};
use crate::output::{Failure, Outcome};

pub struct Plan<'s> {
    site: &'s Site,
    /// The paths to change are from the root.
    pub steps: Vec<Step>,
}

impl<'s> Plan<'s> {
    pub fn new(site: &'s Site, typed: &[Step]) -> Outcome<Self> {
        let mut plan = Self { site, steps: Vec::new() };
        for step in typed {
            let step = match step {
                Step::Put { source, path } => {
                    let is_tree =
                        source.metadata().map_err(|error| Failure::io(source, error))?.is_dir();
                    let goes_inside =
                        names_directory(path) && (!is_tree || plan.takes_tree(path, source)?);
                    let path = plan.destination(path, source, goes_inside)?;
                    if !is_tree && plan.foresee(&path).is_some_and(|there| there.is_dir()) {
                        let hint = "to put a file into a directory, end the path with a slash";
                        return Err(Failure::io(&path, Errno::ISDIR.into())
                            .with(|refusal| refusal.notes.push(hint.into())));
                    }
                    Step::Put { source: source.clone(), path }
                }
                Step::Remove { path } => Step::Remove { path: plan.existing(path)? },
                Step::Move { old, new } => {
                    let old = plan.existing(old)?;
                    let is_tree = plan.foresee(&old).is_some_and(|there| there.is_dir());
                    let is_there = plan.foresee(&plan.meaning(new)?).is_some();
                    Step::Move {
                        new: plan.destination(
                            new,
                            &old,
                            names_directory(new) && (is_there || !is_tree),
                        )?,
                        old,
                    }
                }
            };
            plan.steps.push(step);
        }
        Ok(plan)
    }

    /// Whether a tree goes into a path that ends in a slash. It never takes the place of one.
    fn takes_tree(&self, typed: &Path, source: &Path) -> Outcome<bool> {
        let path = changeable(typed, self.meaning(typed)?)?;
        match source.file_name() {
            _ if self.foresee(&path).is_none() => Ok(false),
            Some(name) if path.file_name() != Some(name) => Ok(true),
            // A shell's completion adds the slash, so with equal names either may be meant.
            _ => {
                let message = format!(
                    "{typed:?} ends in a slash: leave that out to replace the directory with {source:?}, or add the name that the tree is to have in it"
                );
                Err(Failure::new(ErrorKind::Argument, message))
            }
        }
    }

    /// What the steps so far leave at a path.
    fn foresee(&self, path: &Path) -> Option<Metadata> {
        self.foresee_after(self.steps.len(), path)
    }

    pub fn foresee_after(&self, steps: usize, path: &Path) -> Option<Metadata> {
        let mut path = path.to_path_buf();
        let moved = |path: &Path, from: &Path, to: &Path| {
            path.strip_prefix(from)
                .ok()
                .map(|rest| to.components().chain(rest.components()).collect::<PathBuf>())
        };
        for step in self.steps[..steps].iter().rev() {
            match step {
                Step::Put { source, path: put } if path == *put => return source.metadata().ok(),
                Step::Put { source, path: put } if path.starts_with(put) => {
                    return moved(&path, put, source)?.symlink_metadata().ok();
                }
                // It is made if it is missing.
                Step::Put { path: made, .. } | Step::Move { new: made, .. }
                    if made.starts_with(&path) && *made != path =>
                {
                    return self.site.root.metadata().ok();
                }
                Step::Move { old, new } if path.starts_with(new) => path = moved(&path, new, old)?,
                Step::Remove { path: gone } | Step::Move { old: gone, .. }
                    if path.starts_with(gone) =>
                {
                    return None;
                }
                _ => {}
            }
        }
        self.site.root.join(path).symlink_metadata().ok()
    }

    /// It never depends on what is there, except to refuse a path that has two meanings.
    fn meaning(&self, typed: &Path) -> Outcome<PathBuf> {
        let site = self.site;
        let (from_root, in_shell) = (site.follow(&site.given, typed), site.as_in_shell(typed));
        let is_inside = |path: &PathBuf| site.root.join(path).starts_with(&site.given);
        let is_outside = !std::env::current_dir().is_ok_and(|here| here.starts_with(&site.given));
        let meaning = match (from_root, in_shell) {
            (from_root, in_shell) if is_dotted(typed) => in_shell.or(from_root),
            (Some(from_root), Some(in_shell))
                if is_outside
                    && from_root != in_shell
                    && is_inside(&in_shell)
                    && site.root.join(&in_shell) != site.given =>
            {
                let first =
                    typed.iter().next().and_then(|first| site.follow(&site.given, first.as_ref()));
                if first.is_some_and(|first| self.foresee(&first).is_some()) {
                    let [one, other] = [from_root, in_shell].map(|path| site.root.join(path));
                    let message =
                        format!("{typed:?} may mean {one:?} or {other:?}: write one of those");
                    return Err(Failure::new(ErrorKind::Argument, message));
                }
                Some(in_shell)
            }
            (from_root, _) => from_root,
        };
        meaning.ok_or_else(|| site.outside(typed))
    }

    fn existing(&self, typed: &Path) -> Outcome<PathBuf> {
        let path = changeable(typed, self.meaning(typed)?)?;
        if self.foresee(&path).is_some() {
            return Ok(path);
        }
        let is_nearby =
            self.site.as_in_shell(typed).is_some_and(|other| self.foresee(&other).is_some());
        let hint = is_nearby
            .then(|| "a path is from ROOT: start it with ./ for the current directory".into());
        Err(Failure::io(&self.site.root.join(path), Errno::NOENT.into())
            .with(|refusal| refusal.notes.extend(hint)))
    }

    /// With `goes_inside`, `typed` names the directory in which `source` keeps its name.
    fn destination(&self, typed: &Path, source: &Path, goes_inside: bool) -> Outcome<PathBuf> {
        let path = self.meaning(typed)?;
        let path = match source.file_name().filter(|_| goes_inside) {
            Some(name) if path == Path::new(".") => name.into(),
            Some(name) => path.join(name),
            None => path,
        };
        changeable(typed, path)
    }
}

fn names_directory(typed: &Path) -> bool {
    let last = typed.as_os_str().as_bytes().rsplit(|&byte| byte == b'/').next();
    matches!(last, Some(b"" | b"." | b".."))
}

fn changeable(typed: &Path, path: PathBuf) -> Outcome<PathBuf> {
    let cause = if path == Path::new(".") {
        "the root itself cannot be changed: give the directory above it as ROOT"
    } else if path.starts_with(STORE_DIRECTORY) {
        "the path leads into the store's own directory"
    } else {
        return Ok(path);
    };
    Err(Failure::new(ErrorKind::OutsideRoot, format_args!("{typed:?}: {cause}")))
}
