//! What the root should hold: the committed transactions, applied one after another.

use std::collections::BTreeMap;

use rescind::store::disk::FileType;

use crate::disk::{Attributes, Id, Machine, ROOT, Sim};
use crate::host::{self, PAGES, Page};
use crate::operation::Op;

#[derive(Clone, Debug)]
pub enum Change {
    Page(u64, Page),
    /// With the time at which it was made.
    File(Op, i64),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    pub file_type: FileType,
    attributes: Attributes,
    bytes: Vec<u8>,
}

#[derive(Clone)]
pub struct Root {
    pub pages: Vec<Page>,
    pub paths: BTreeMap<String, Id>,
    nodes: BTreeMap<Id, Node>,
}

#[derive(Clone)]
pub struct Model {
    pub committed: Root,
    pub prepared: BTreeMap<Vec<u8>, Vec<Change>>,
}

impl Root {
    /// What a program that goes around the store would see.
    pub fn read(sim: &Sim) -> Self {
        let pages = host::read_all(sim);
        let mut root = Self { pages, paths: BTreeMap::new(), nodes: BTreeMap::new() };
        root.walk(&mut sim.state().machine, ROOT, "");
        root
    }

    fn walk(&mut self, machine: &mut Machine, dir: Id, prefix: &str) {
        for (name, &id) in machine.inode(dir).entries.clone().iter() {
            if name != b".rescind" && name != host::FILE {
                let (path, inode) = (format!("{prefix}{}", name.escape_ascii()), machine.inode(id));
                let (file_type, mut attributes) = (inode.file_type, inode.attributes().clone());
                // The model knows only in which step a file was written.
                let seconds =
                    if file_type == FileType::Regular { attributes.modified.0 } else { 0 };
                (attributes.modified, attributes.changed) = ((seconds, 0), 0);
                self.nodes.insert(
                    id,
                    Node { file_type, attributes, bytes: inode.contents.bytes().to_vec() },
                );
                if file_type == FileType::Directory {
                    self.walk(machine, id, &format!("{path}/"));
                }
                self.paths.insert(path, id);
            }
        }
    }

    pub fn node(&self, path: &str) -> Option<&Node> {
        self.paths.get(path).map(|id| &self.nodes[id])
    }

    pub fn bytes(&self, path: &str) -> Option<&[u8]> {
        self.node(path).map(|node| &*node.bytes)
    }

    pub fn listing(&self) -> Vec<(String, bool)> {
        self.paths
            .iter()
            .map(|(path, id)| (path.clone(), self.nodes[id].file_type == FileType::Directory))
            .collect()
    }

    pub fn differs_at(&self, found: &Self, path: &str) -> Option<String> {
        let (expected, found) = (self.node(path), found.node(path));
        let brief = |node: Option<&Node>| {
            let sum = |bytes: &[u8]| {
                bytes.iter().fold(0u16, |sum, &byte| sum.wrapping_mul(31).wrapping_add(byte.into()))
            };
            format!(
                "{:?}",
                node.map(|node| (
                    node.file_type,
                    &node.attributes,
                    node.bytes.len(),
                    sum(&node.bytes)
                ))
            )
        };
        (expected != found)
            .then(|| format!("{path}: expected {}, found {}", brief(expected), brief(found)))
    }

    /// The first difference, if there is one.
    pub fn differs(&self, found: &Self) -> Option<String> {
        if let Some(key) = (0..PAGES).find(|&key| self.pages[key] != found.pages[key]) {
            return Some(format!(
                "page {key}: expected {:?}, found {:?}",
                self.pages[key], found.pages[key]
            ));
        }
        let first_name =
            |root: &Self, path: &str| root.paths.values().position(|&id| id == root.paths[path]);
        let difference = self
            .paths
            .keys()
            .chain(found.paths.keys())
            .find_map(|path| self.differs_at(found, path));
        difference.or_else(|| {
            let path =
                self.paths.keys().find(|path| first_name(self, path) != first_name(found, path))?;
            Some(format!("{path} has the wrong hard links"))
        })
    }

    pub fn apply(&mut self, changes: &[Change]) {
        for change in changes {
            match change {
                Change::Page(key, page) => self.pages[*key as usize] = *page,
                Change::File(op, now) => self.perform(op, (*now, 0)),
            }
        }
    }

    fn add(&mut self, path: &str, file_type: FileType, attributes: Attributes, bytes: &[u8]) {
        let id = self.nodes.last_key_value().map_or(0, |(id, _)| id + 1);
        self.nodes.insert(id, Node { file_type, attributes, bytes: bytes.to_vec() });
        self.paths.insert(path.into(), id);
    }

    fn remove_tree(&mut self, top: &str) {
        self.paths.retain(|path, _| path != top && !path.starts_with(&format!("{top}/")));
    }

    fn at(&mut self, path: &str) -> &mut Node {
        let id = self
            .paths
            .get(path)
            .unwrap_or_else(|| panic!("an operation succeeded on {path}, which is not committed"));
        self.nodes.get_mut(id).unwrap()
    }

    /// The effect of an operation that succeeded.
    fn perform(&mut self, op: &Op, modified: (i64, u32)) {
        let with_mode = |mode| Attributes { mode, ..Attributes::default() };
        match op {
            Op::Create(path, data, mode) => {
                self.add(path, FileType::Regular, Attributes { modified, ..with_mode(*mode) }, data)
            }
            Op::Stage(top, entries) => {
                let old = self.node(top).filter(|node| node.file_type == FileType::Directory);
                let attributes = old.map_or(with_mode(0o755), |node| node.attributes.clone());
                self.remove_tree(top);
                self.add(top, FileType::Directory, attributes, b"");
                for (path, data) in entries {
                    let path = format!("{top}/{path}");
                    let made = data.clone().map_or(Op::Mkdir(path.clone(), 0o777), |data| {
                        Op::Create(path, data, 0o600)
                    });
                    self.perform(&made, modified);
                }
            }
            Op::Replace(path, data) | Op::Stream(path, data) => {
                let old = self.node(path).map_or(with_mode(0o644), |node| node.attributes.clone());
                self.add(path, FileType::Regular, Attributes { modified, ..old }, data);
            }
            Op::Mkdir(path, mode) => {
                self.add(path, FileType::Directory, with_mode(mode & 0o1755), b"")
            }
            Op::Symlink(target, path) => {
                self.add(path, FileType::Symlink, with_mode(0o777), target.as_bytes())
            }
            Op::Write(path, offset, data) => {
                let (node, offset) = (self.at(path), *offset as usize);
                node.bytes.resize(node.bytes.len().max(offset + data.len()), 0);
                node.bytes[offset..][..data.len()].copy_from_slice(data);
                node.attributes.modified = modified;
            }
            Op::Truncate(path, size_bytes) => {
                self.at(path).bytes.resize(*size_bytes as usize, 0);
                self.at(path).attributes.modified = modified;
            }
            Op::Chmod(path, mode) => self.at(path).attributes.mode = *mode,
            Op::Chown(path, uid, gid) => {
                let Node { file_type, attributes, .. } = self.at(path);
                (attributes.uid, attributes.gid) = (*uid, *gid);
                attributes.mode &= if *file_type == FileType::Regular { !0o6000 } else { !0 };
            }
            Op::SetXattr(path, name, value) => {
                drop(self.at(path).attributes.xattrs.insert(name.as_bytes().into(), value.clone()))
            }
            Op::RemoveXattr(path, name) => {
                drop(self.at(path).attributes.xattrs.remove(name.as_bytes()))
            }
            Op::Unlink(path) | Op::Rmdir(path) => drop(self.paths.remove(path)),
            Op::Rmtree(top) => self.remove_tree(top),
            Op::Link(existing, path) => drop(self.paths.insert(path.clone(), self.paths[existing])),

            Op::Rename(old, new) => {
                let moved = self
                    .paths
                    .keys()
                    .filter(|path| *path == old || path.starts_with(&format!("{old}/")));
                for path in moved.cloned().collect::<Vec<_>>() {
                    let id = self.paths.remove(&path).unwrap();
                    self.paths.insert(format!("{new}{}", &path[old.len()..]), id);
                }
            }
        }
    }
}
