//! Files that appear beside the paths of an `apply` that is rolled back. A check may leave a journal
//! there, which its program would then apply to the restored file.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde_json::json;

use crate::arguments::Step;
use crate::finding::STORE_DIRECTORY;
use crate::output::{Failure, add_path, counted};

const MOST_NAMED: usize = 8;

pub struct Neighbours<'p> {
    root: &'p Path,
    /// All are from the root.
    directories: BTreeSet<&'p Path>,
    known: BTreeSet<PathBuf>,
}

impl<'p> Neighbours<'p> {
    /// Notes what lies beside the paths of these steps now.
    pub fn watch(root: &'p Path, steps: &'p [Step]) -> Self {
        let paths = steps.iter().flat_map(|step| match step {
            Step::Put { path, .. } | Step::Remove { path } => [path, path],
            Step::Move { old, new } => [old, new],
        });
        let directories = paths.clone().filter_map(|path| path.parent()).collect();
        let mut neighbours = Self { root, directories, known: BTreeSet::new() };
        let own = paths.flat_map(|path| path.ancestors()).chain([Path::new(STORE_DIRECTORY)]);
        neighbours.known = neighbours.list().chain(own.map(Into::into)).collect();
        neighbours
    }

    fn list(&self) -> impl Iterator<Item = PathBuf> {
        self.directories.iter().flat_map(|directory| {
            let entries = self.root.join(directory).read_dir().into_iter().flatten().flatten();
            entries.map(|entry| directory.join(entry.file_name()))
        })
    }

    /// Adds to a failure the ones that have appeared since.
    pub fn report(&self, failure: Failure) -> Failure {
        let new: BTreeSet<_> = self.list().filter(|path| !self.known.contains(path)).collect();
        let object = |path: &PathBuf| {
            let mut object = json!({});
            add_path(&mut object, "path", Some(path));
            object
        };
        failure.with(|refusal| {
            refusal.json["appeared"] = new.iter().map(object).collect();
            refusal.notes.extend(new.iter().take(MOST_NAMED).map(|path| {
                format!(
                    "{path:?} appeared meanwhile and is still there: remove it if the check made it"
                )
            }));
            if let Some(more @ 1..) = new.len().checked_sub(MOST_NAMED) {
                let more = counted(more as u64, "more file");
                refusal.notes.push(format!("{more} appeared: --json lists them"));
            }
        })
    }
}
