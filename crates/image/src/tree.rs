//! Applies layers to a tree in memory, and writes the result out.
//!
//! Links are followed only in memory, where `..` and `/` cannot leave the tree. On the disk each
//! name is new in a folder that we have just made, so no link is followed there.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, utimensat};

use crate::error::{Result, Step, excerpt, refused};
use crate::layer::{self, Entry, Kind, parts, times};
use crate::limits::{self, Budget, Limits};

const ROOT: usize = 0;
/// As in the kernel.
const LINKS: usize = 40;
/// A sandbox has its own, so an image's are always empty folders.
const KERNEL_FOLDERS: [&str; 3] = ["dev", "proc", "sys"];

struct Node {
    modified: u64,
    body: Body,
}

enum Body {
    Folder { mode: u32, children: BTreeMap<Box<[u8]>, usize> },
    File { layer: usize, number: usize, size: u64 },
    Link(Box<[u8]>),
}

fn folder(mode: u32) -> Body {
    Body::Folder { mode, children: BTreeMap::new() }
}

/// How the files of a tree come from those of its layers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Files {
    Shared,
    Copied,
}

pub(crate) struct Tree<'a> {
    layers: &'a [PathBuf],
    nodes: Vec<Node>,
    budget: Budget,
    /// How many more names may be looked up. Links can make one path cost thousands.
    lookups: u64,
}

impl<'a> Tree<'a> {
    pub fn of(layers: &'a [PathBuf], limits: Limits) -> Result<Self> {
        let nodes = vec![Node { modified: 0, body: folder(0o755) }];
        let lookups = limits.files.saturating_mul(limits::DEPTH as u64);
        let mut tree = Self { layers, nodes, budget: Budget::new(limits), lookups };
        for (layer, path) in layers.iter().enumerate() {
            let entries = layer::entries(path)?;
            let (removals, additions): (Vec<_>, Vec<_>) = (entries.iter().enumerate())
                .partition(|(_, entry)| matches!(entry.kind, Kind::Whiteout | Kind::Opaque));
            // A whiteout hides only lower layers, wherever in its own it stands.
            for (number, entry) in removals.into_iter().chain(additions) {
                tree.apply(layer, number, entry)
                    .map_err(|error| error.within(format_args!("`{}`", excerpt(&entry.path))))?;
            }
        }
        for name in KERNEL_FOLDERS {
            tree.nodes.push(Node { modified: 0, body: folder(0o755) });
            let node = tree.nodes.len() - 1;
            tree.children(ROOT).insert(name.as_bytes().into(), node);
        }
        Ok(tree)
    }

    fn apply(&mut self, layer: usize, number: usize, entry: &Entry) -> Result<()> {
        let (Entry { path, modified, kind }, (above, name)) = (entry, split(&entry.path));
        let body = match kind {
            Kind::Opaque => {
                self.walk(path, false)?.into_iter().for_each(|it| self.children(it).clear());
                return Ok(());
            }
            Kind::Whiteout | Kind::Special => {
                self.walk(above, false)?.and_then(|parent| self.children(parent).remove(name));
                return Ok(());
            }
            Kind::HardLink(target) => {
                self.budget.spend_file(name.len())?;
                let node = self.find(target)?.filter(|node| !self.is_folder(*node));
                let node =
                    node.ok_or_else(|| refused!("it is a hard link to no file of the image"))?;
                return self.place(above, name, node);
            }
            Kind::Folder { .. } if path.is_empty() => return Ok(()),
            Kind::Folder { mode } => match self.find(path)?.map(|node| &mut self.nodes[node]) {
                Some(Node { modified: time, body: Body::Folder { mode: own, .. } }) => {
                    (*time, *own) = (*modified, *mode);
                    return Ok(());
                }
                _ => folder(*mode),
            },
            Kind::File { size } => {
                self.budget.spend_bytes(*size)?;
                Body::File { layer, number, size: *size }
            }
            Kind::Link(target) => Body::Link(target[..].into()),
        };
        let node = self.add(name, Node { modified: *modified, body })?;
        self.place(above, name, node)
    }

    fn add(&mut self, name: &[u8], node: Node) -> Result<usize> {
        let link = if let Body::Link(target) = &node.body { target.len() } else { 0 };
        self.budget.spend_file(name.len() + link)?;
        self.nodes.push(node);
        Ok(self.nodes.len() - 1)
    }

    fn place(&mut self, above: &[u8], name: &[u8], node: usize) -> Result<()> {
        let parent = self.walk(above, true)?.ok_or_else(|| refused!("it lies beneath a file"))?;
        self.children(parent).insert(name.into(), node);
        Ok(())
    }

    /// What is at `path`. A last link is not followed.
    fn find(&mut self, path: &[u8]) -> Result<Option<usize>> {
        let (above, name) = split(path);
        Ok(self.walk(above, false)?.and_then(|parent| self.children(parent).get(name).copied()))
    }

    /// The folder that `path` leads to. With `create`, those that are missing on the way are made.
    fn walk(&mut self, path: &[u8], create: bool) -> Result<Option<usize>> {
        let mut ahead: Vec<Vec<u8>> = parts(path).rev().map(Into::into).collect();
        let (mut trail, mut links) = (Vec::new(), 0);
        while let Some(name) = ahead.pop() {
            self.lookups = self.lookups.saturating_sub(1);
            if links > LINKS || trail.len() >= limits::DEPTH || self.lookups == 0 {
                return Err(refused!("the links on its way loop, or lead too deep"));
            }
            if name == b".." {
                trail.pop();
                continue;
            }
            let here = *trail.last().unwrap_or(&ROOT);
            let next = match self.children(here).get(&name[..]).copied() {
                Some(next) => next,
                None if create => {
                    let new = self.add(&name, Node { modified: 0, body: folder(0o755) })?;
                    self.children(here).insert(name.into(), new);
                    new
                }
                None => return Ok(None),
            };
            match &self.nodes[next].body {
                Body::Folder { .. } => trail.push(next),
                Body::File { .. } => return Ok(None),
                Body::Link(target) => {
                    links += 1;
                    if target.starts_with(b"/") {
                        trail.clear();
                    }
                    ahead.extend(parts(target).rev().map(Into::into));
                }
            }
        }
        Ok(Some(*trail.last().unwrap_or(&ROOT)))
    }

    fn is_folder(&self, node: usize) -> bool {
        matches!(self.nodes[node].body, Body::Folder { .. })
    }

    fn children(&mut self, node: usize) -> &mut BTreeMap<Box<[u8]>, usize> {
        match &mut self.nodes[node].body {
            Body::Folder { children, .. } => children,
            _ => unreachable!("`walk` yields only folders"),
        }
    }

    /// Creates `root`, and returns the bytes in its files.
    pub fn write(&self, root: &Path, files: Files) -> Result<u64> {
        let mut writer = Writer { tree: self, files, written: HashMap::new(), bytes: 0 };
        writer.write(ROOT, root).map(|()| writer.bytes)
    }
}

fn split(path: &[u8]) -> (&[u8], &[u8]) {
    let slash = path.iter().rposition(|byte| *byte == b'/');
    slash.map_or((b"", path), |at| (&path[..at], &path[at + 1..]))
}

struct Writer<'a> {
    tree: &'a Tree<'a>,
    files: Files,
    /// The files that have been written, and for a copy, where.
    written: HashMap<usize, Option<PathBuf>>,
    bytes: u64,
}

impl Writer<'_> {
    fn write(&mut self, node: usize, path: &Path) -> Result<()> {
        let Node { modified, body } = &self.tree.nodes[node];
        match body {
            Body::Folder { mode, children } => {
                fs::create_dir(path).step_on("create", path)?;
                for (name, child) in children {
                    self.write(*child, &path.join(OsStr::from_bytes(name)))?;
                }
                fs::set_permissions(path, Permissions::from_mode(*mode))
            }
            Body::Link(target) => symlink(OsStr::from_bytes(target), path),
            Body::File { layer, number, size } => {
                let stored = layer::content(&self.tree.layers[*layer], *number);
                let earlier = self.written.get(&node);
                let shared = (self.files == Files::Shared).then_some(&stored);
                let twin = earlier.and_then(Option::as_ref).or(shared);
                let linked = twin.is_some_and(|twin| fs::hard_link(twin, path).is_ok());
                match earlier {
                    None => self.bytes += size,
                    // A file can have only so many links, and each copy takes room again.
                    Some(_) if !linked => self.tree.budget.spend_bytes(*size)?,
                    Some(_) => {}
                }
                if linked {
                    self.written.entry(node).or_default();
                    return Ok(());
                }
                self.written.insert(node, Some(path.into()));
                copy(&stored, path)
            }
        }
        .and_then(|()| Ok(utimensat(CWD, path, &times(*modified), AtFlags::SYMLINK_NOFOLLOW)?))
        .step_on("create", path)
    }
}

fn copy(from: &Path, to: &Path) -> io::Result<()> {
    let (mut source, mut copy) = (File::open(from)?, File::create_new(to)?);
    io::copy(&mut source, &mut copy)?;
    copy.set_permissions(source.metadata()?.permissions())
}
