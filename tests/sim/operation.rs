//! Random file operations, over so few names that they often meet.

use std::path::Path;

use fastrand::Rng;
use rescind::files::Operation;
use rescind::store::{Result, Transaction};

const MODES: [u32; 12] =
    [0o755, 0o644, 0o600, 0o700, 0o4755, 0o2775, 0o1777, 0o555, 0o444, 0o300, 0o200, 0];

#[derive(Clone, Debug)]
pub enum Op {
    Create(String, Vec<u8>, u32),
    Replace(String, Vec<u8>),
    Write(String, u64, Vec<u8>),
    Truncate(String, u64),
    Chmod(String, u32),
    Chown(String, u32, u32),
    Rename(String, String),
    Unlink(String),
    Mkdir(String, u32),
    Rmdir(String),
    Rmtree(String),
    Symlink(String, String),
    Link(String, String),
    SetXattr(String, &'static str, Vec<u8>),
    RemoveXattr(String, &'static str),
    /// A tree is staged, filled and published. Only the first of a batch may be this or the next.
    Stage(String, Vec<Staged>),
    Stream(String, Vec<u8>),
}

/// A path in a staged tree, and a file's bytes or `None` for a directory.
pub type Staged = (&'static str, Option<Vec<u8>>);

/// Another program, which makes a directory or writes a file at an absolute path.
pub type Fill<'f> = &'f dyn Fn(&Path, Option<&[u8]>);

#[allow(dead_code, reason = "the simulator has no real files")]
pub fn fill_really(path: &Path, data: Option<&[u8]>) {
    data.map_or_else(|| std::fs::create_dir(path), |data| std::fs::write(path, data)).unwrap();
}

/// How awkward the operations may be.
pub struct Variety {
    /// What a symbolic link may say.
    pub targets: &'static [&'static str],
    /// What is now and then put at the end of a path.
    pub endings: &'static [&'static str],
    /// Offsets and lengths stay below this.
    pub most_bytes: u64,
}

/// Draws paths, mostly of the sort that an operation needs.
struct Paths<'a> {
    rng: Rng,
    endings: &'a [&'a str],
    /// Each existing path, and whether it is a directory.
    listing: &'a [(String, bool)],
}

impl Paths<'_> {
    fn under(&mut self, is_directory: Option<bool>) -> String {
        let name = char::from(self.rng.u8(b'a'..=b'd'));
        let parents = self
            .listing
            .iter()
            .filter(|(path, is)| path.len() < 5 && is_directory.is_none_or(|wanted| *is == wanted));
        let parents: Vec<_> = parents.collect();
        parents
            .get(self.rng.usize(..=parents.len()))
            .map_or(name.into(), |(parent, _)| format!("{parent}/{name}"))
    }

    fn new_name(&mut self) -> String {
        let is_directory = (self.rng.u8(..16) != 0).then_some(true);
        let path = self.under(is_directory);
        self.spell(path)
    }

    fn spell(&mut self, path: String) -> String {
        path + self.rng.choice(self.endings).filter(|_| self.rng.u8(..12) == 0).unwrap_or(&"")
    }

    fn vacant(&mut self) -> String {
        let names = [(); 4].map(|()| self.new_name());
        let is_vacant = |name: &&String| !self.listing.iter().any(|(path, _)| path == *name);
        names.iter().find(is_vacant).unwrap_or(&names[0]).clone()
    }

    fn existing(&mut self, is_directory: Option<bool>) -> String {
        let is_directory = is_directory.filter(|_| self.rng.u8(..16) != 0);
        let fitting: Vec<_> = self
            .listing
            .iter()
            .filter(|(_, is)| is_directory.is_none_or(|wanted| *is == wanted))
            .collect();
        match self.rng.choice(fitting).filter(|_| self.rng.u8(..16) != 0) {
            Some((path, _)) => self.spell(path.clone()),
            None => self.new_name(),
        }
    }
}

impl Op {
    /// As `random`, for an operation that starts its batch.
    pub fn random_first(rng: &mut Rng, listing: &[(String, bool)], variety: &Variety) -> Self {
        let mut paths = Paths { rng: rng.fork(), endings: &[], listing };
        let data = |rng: &mut Rng| vec![rng.u8(1..); rng.usize(1..700)];
        match rng.u8(..24) {
            0 => Self::Stream(paths.existing(Some(false)), data(rng)),
            roll @ 1..4 => {
                let entries = ["a", "b", "b/a", "b/c", "b/c/d"].into_iter().take(rng.usize(..6));
                let entries =
                    entries.map(|path| (path, (!["b", "b/c"].contains(&path)).then(|| data(rng))));
                let path = if roll == 1 { paths.new_name() } else { paths.existing(Some(true)) };
                Self::Stage(path, entries.collect())
            }
            _ => Self::random(rng, listing, variety),
        }
    }

    pub fn random(rng: &mut Rng, listing: &[(String, bool)], variety: &Variety) -> Self {
        let Variety { targets, endings, most_bytes } = *variety;
        let mut paths = Paths { rng: rng.fork(), endings, listing };
        let length = if rng.u8(..6) == 0 { rng.u64(1..most_bytes) } else { rng.u64(1..24) };
        let data = vec![rng.u8(1..); length as usize];
        let offset = if rng.bool() { rng.u64(..most_bytes) } else { rng.u64(..16) };
        let mode = MODES[rng.usize(..2 * MODES.len()).saturating_sub(MODES.len())];
        let attribute = rng.choice(["user.one", "user.two"]).unwrap();
        match rng.u8(..if listing.iter().all(|(_, is_directory)| *is_directory) { 4 } else { 24 }) {
            0..2 => Self::Create(paths.vacant(), data, mode),
            3 => Self::Replace(paths.existing(Some(false)), data),
            4..7 => Self::Write(paths.existing(Some(false)), offset, data),
            7 | 22 => Self::Truncate(paths.existing(Some(false)), offset),
            8..10 => Self::Chmod(paths.existing(None), mode),
            10 => Self::Chown(paths.existing(None), 1000 + rng.u32(..2), 1000 + rng.u32(..2)),
            11..14 => Self::Rename(paths.existing(None), paths.new_name()),
            14 => Self::Unlink(paths.existing(Some(false))),
            2 | 15 => Self::Mkdir(paths.vacant(), mode),
            16 => Self::Rmdir(paths.existing(Some(true))),
            23 => Self::Rmtree(paths.existing(Some(true))),
            17 => Self::Symlink(rng.choice(targets).unwrap().to_string(), paths.vacant()),
            18 => Self::Link(paths.existing(Some(false)), paths.vacant()),
            19 | 20 => {
                Self::SetXattr(paths.existing(None), attribute, data[..data.len().min(20)].to_vec())
            }
            _ => Self::RemoveXattr(paths.existing(None), attribute),
        }
    }

    /// Guesses what the operation does to the listing, so that a batch can build on it.
    pub fn foresee(&self, listing: &mut Vec<(String, bool)>) {
        match self {
            Self::Create(path, ..) | Self::Link(_, path) => listing.push((path.clone(), false)),
            Self::Mkdir(path, _) => listing.push((path.clone(), true)),
            Self::Unlink(gone) | Self::Rmdir(gone) => listing.retain(|(path, _)| path != gone),
            Self::Rmtree(gone) => listing.retain(|(path, _)| !path.starts_with(gone)),
            Self::Stage(top, entries) => {
                listing.retain(|(path, _)| !path.starts_with(top));
                listing.push((top.clone(), true));
                listing.extend(
                    entries.iter().map(|(path, data)| (format!("{top}/{path}"), data.is_none())),
                );
            }
            Self::Rename(old, new) => {
                for (path, _) in listing.iter_mut().filter(|(path, _)| path.starts_with(old)) {
                    path.replace_range(..old.len(), new);
                }
            }
            _ => {}
        }
    }

    fn borrowed<'a>(&'a self, staged: &'a Path) -> Operation<'a> {
        let at = Path::new;
        match self {
            Self::Stage(..) | Self::Stream(..) => Operation::Publish { staged },
            Self::Create(path, data, mode) => {
                Operation::Create { path: at(path), data, mode: *mode }
            }
            Self::Replace(path, data) => Operation::Replace { path: at(path), data },
            Self::Write(path, offset, data) => {
                Operation::Write { path: at(path), offset: *offset, data }
            }
            Self::Truncate(path, size) => Operation::Truncate { path: at(path), size_bytes: *size },
            Self::Chmod(path, mode) => Operation::Chmod { path: at(path), mode: *mode },
            Self::Chown(path, uid, gid) => {
                Operation::Chown { path: at(path), uid: Some(*uid), gid: Some(*gid) }
            }
            Self::Rename(old, new) => Operation::Rename { old: at(old), new: at(new) },
            Self::Unlink(path) => Operation::Unlink { path: at(path) },
            Self::Mkdir(path, mode) => Operation::Mkdir { path: at(path), mode: *mode },
            Self::Rmdir(path) => Operation::Rmdir { path: at(path) },
            Self::Rmtree(path) => Operation::Rmtree { path: at(path) },
            Self::Symlink(target, path) => {
                Operation::Symlink { target: at(target), path: at(path) }
            }
            Self::Link(existing, path) => {
                Operation::Link { existing: at(existing), path: at(path) }
            }
            Self::SetXattr(path, name, value) => {
                Operation::Setxattr { path: at(path), name: name.as_bytes(), value }
            }
            Self::RemoveXattr(path, name) => {
                Operation::Removexattr { path: at(path), name: name.as_bytes() }
            }
        }
    }
}

pub fn perform(transaction: &mut Transaction, ops: &[Op], fill: Fill<'_>) -> Result<()> {
    let staged = match &ops[0] {
        Op::Stage(path, entries) => transaction.stage(path).inspect(|top| {
            entries.iter().for_each(|(path, data)| fill(&top.join(path), data.as_deref()))
        })?,
        Op::Stream(path, data) => {
            transaction.stage_file(path).inspect(|file| fill(file, Some(data)))?
        }
        _ => Default::default(),
    };
    transaction.apply(&ops.iter().map(|op| op.borrowed(&staged)).collect::<Vec<_>>())
}

/// For a trace: data shows as its length.
pub fn brief(ops: &[Op]) -> String {
    let describe = |op: &Op| match op {
        Op::Create(path, data, mode) => {
            format!("Create({path:?}, {} bytes, {mode:#o})", data.len())
        }
        Op::Replace(path, data) => format!("Replace({path:?}, {} bytes)", data.len()),
        Op::Stream(path, data) => format!("Stream({path:?}, {} bytes)", data.len()),
        Op::Stage(path, entries) => format!("Stage({path:?}, {} entries)", entries.len()),
        Op::Write(path, offset, data) => format!("Write({path:?}, {offset}, {} bytes)", data.len()),
        Op::SetXattr(path, name, value) => {
            format!("SetXattr({path:?}, {name}, {} bytes)", value.len())
        }
        Op::Chmod(path, mode) => format!("Chmod({path:?}, {mode:#o})"),
        _ => format!("{op:?}"),
    };
    ops.iter().map(describe).collect::<Vec<_>>().join(", ")
}
