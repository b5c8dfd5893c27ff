//! Shows an image beneath the generated files and the grants.
//!
//! The root stays the sandbox's tmpfs, and each of the image's top folders is mounted on it. One
//! that lacks something of ours, as `/etc` always does, goes beneath the tmpfs's folder of that
//! name. So what we place always wins, and no link of the image's can send a mount elsewhere.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use bulkhead_jail::layout::{Cover, Grant, Layout, Node, Placed};
use bulkhead_plan::Access;
use rustix::fs::FileType;

use super::Root;
use super::root::{is_filled, is_kernels};
use crate::error::{Result, Step};
use crate::paths;

pub(super) fn add(root: &Root, layout: &mut Layout) -> Result<()> {
    let points = mount_points(layout);
    let top = root.on_host("/".as_ref());
    let mut mounts = Vec::new();
    let mut mount = |at: &Path, cover: fn(Grant) -> Cover, source: PathBuf| {
        mounts.push(Placed { at: at.into(), what: cover(Grant::new(source, Access::ReadOnly)) });
    };
    for entry in paths::list(&top).step_on("list", &top)? {
        let (at, source) = (Path::new("/").join(&entry.name), top.join(&entry.name));
        if points.contains_key(&at) || is_kernels(&at) {
            continue;
        }
        let nodes = || layout.root.iter().filter(|node| node.at.starts_with(&at));
        let mut lacking = points.clone();
        lacking.retain(|point, kind| point.starts_with(&at) && root.kind(point) != Some(*kind));
        if lacking.is_empty() && nodes().all(|node| has(root, node)) {
            if entry.kind.is_symlink() {
                layout.add(&at, Node::Link(fs::read_link(&source).step_on("read", &source)?));
            } else if !entry.kind.is_dir() || is_filled(&source) {
                mount(&at, Cover::Grant, source);
            } else if nodes().next().is_none() {
                layout.add(&at, Node::Folder);
            }
        } else if let Some(source) = root.filled_folder(&at) {
            lacking.iter().for_each(|(point, kind)| make_room(layout, point, *kind));
            mount(&at, Cover::Beneath, source);
            // A folder of ours hides a link of the image's, so it must show what that led to.
            for Placed { at: inner, what } in &layout.root {
                if matches!(what, Node::Folder)
                    && inner.parent().is_some_and(|parent| parent.starts_with(&at))
                    && !points.contains_key(inner)
                    && is_link(root, inner)
                    && let Some(source) = root.filled_folder(inner)
                {
                    mount(inner, Cover::Beneath, source);
                }
            }
        }
    }
    layout.covers.splice(..0, mounts);
    Ok(())
}

/// Where covers go on the root itself, as against on another cover or through a link of ours.
pub(super) fn mount_points(layout: &Layout) -> BTreeMap<PathBuf, FileType> {
    let mut points = BTreeMap::new();
    let links = || layout.root.iter().filter(|node| matches!(node.what, Node::Link(_)));
    for Placed { at, what } in &layout.covers {
        let kind = match what {
            Cover::Pin | Cover::Freeze | Cover::EmptyFolder | Cover::StandIn { .. } => continue,
            Cover::Grant(grant) if !grant.source.is_dir() => FileType::RegularFile,
            _ => FileType::Directory,
        };
        if !at.ancestors().any(|up| points.contains_key(up) || links().any(|link| link.at == up)) {
            points.insert(at.clone(), kind);
        }
    }
    points
}

/// Whether the image has this node already.
fn has(root: &Root, Placed { at, what }: &Placed<Node>) -> bool {
    match what {
        Node::Folder => root.kind(at) == Some(FileType::Directory),
        Node::Link(target) => root.real(at).is_some_and(|real| real == *target),
        _ => false,
    }
}

fn is_link(root: &Root, path: &Path) -> bool {
    let parent = path.parent().and_then(|parent| root.real(parent));
    let kind =
        parent.zip(path.file_name()).and_then(|(parent, name)| root.kind(&parent.join(name)));
    kind == Some(FileType::Symlink)
}

/// Adds a mount point to the tmpfs, with its parents.
fn make_room(layout: &mut Layout, at: &Path, kind: FileType) {
    let Some(parent) = at.parent().filter(|_| layout.root.iter().all(|node| node.at != at)) else {
        return;
    };
    make_room(layout, parent, FileType::Directory);
    layout.add(at, if kind.is_dir() { Node::Folder } else { Node::File(Vec::new()) });
}
