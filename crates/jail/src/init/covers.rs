//! The mounts on top of the root. Their paths may run through folders that an earlier sandbox
//! wrote to, so each is resolved to a descriptor that cannot leave the new root.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use bulkhead_plan::Access;
use bulkhead_sys::landlock::Allow;
use rustix::fs::{
    AtFlags, FileType, Mode, OFlags, ResolveFlags, fstat, mkdirat, mknodat, openat2, unlinkat,
};
use rustix::io::Errno;
use rustix::mount::{MoveMountFlags, move_mount};

use super::confine::Wall;
use super::image::{spare_folder, underlay};
use super::root::{EMPTY, inside, make_folder, new_filesystem, new_tmpfs, open_path, write_file};
use super::storage::{self, Stacks};
use crate::error::{Result, Step};
use crate::grant::{copy_tree, restrict};
use crate::layout::{Cover, Layout, Placed};

const STAND_IN: &str = "dev/.stand-in";

pub(super) struct Coverer<'a> {
    root: &'a OwnedFd,
    root_device: u64,
    wall: &'a Wall,
    /// The covers so far whose contents were written by a sandbox: where, and which mount.
    stored: Vec<(PathBuf, u64)>,
    /// Where the workspace is, if it lies under layers.
    reviewed: Option<PathBuf>,
}

impl<'a> Coverer<'a> {
    pub fn new(root: &'a OwnedFd, wall: &'a Wall) -> io::Result<Self> {
        Ok(Self {
            root,
            root_device: fstat(root)?.st_dev,
            wall,
            stored: Vec::new(),
            reviewed: None,
        })
    }

    /// `trees` has one entry for each grant.
    pub fn cover_all(mut self, layout: &Layout, trees: Vec<OwnedFd>) -> Result<()> {
        let mut trees = trees.into_iter();
        let stacks = layout.storage.as_ref().map(|it| Stacks::open(it, trees.next())).transpose();
        let stacks = stacks.step("mount the sandbox's stored files")?;
        for (index, Placed { at, what }) in layout.covers.iter().enumerate() {
            match self.cover(inside(at), what, index, &mut trees, stacks.as_ref()) {
                Err(error) if self.is_shadowed(inside(at), what, &error) => {}
                covered => covered.step(format_args!("mount {}", at.display()))?,
            }
        }
        stacks.map(Stacks::close).transpose().map(drop).step("unmount the other stored files")
    }

    /// Whether the layers have removed or replaced what `what` protects, so that it does not show.
    fn is_shadowed(&self, at: &Path, what: &Cover, error: &io::Error) -> bool {
        let gone = [Errno::NOENT, Errno::LOOP, Errno::NOTDIR];
        matches!(what, Cover::Pin | Cover::Freeze | Cover::EmptyFolder | Cover::StandIn { .. })
            && Errno::from_io_error(error).is_some_and(|errno| gone.contains(&errno))
            && self
                .reviewed
                .as_ref()
                .is_some_and(|top| at.starts_with(top) && self.find(top).is_ok())
    }

    fn cover(
        &mut self,
        at: &Path,
        what: &Cover,
        index: usize,
        trees: &mut impl Iterator<Item = OwnedFd>,
        stacks: Option<&Stacks<'_>>,
    ) -> io::Result<()> {
        match what {
            Cover::Own(name, mode) => {
                self.attach_stored(&stacks.ok_or(Errno::INVAL)?.own(name, *mode)?, at)
            }
            Cover::Review(_) => {
                let lower = trees.next().ok_or(Errno::BADF)?;
                self.attach_stored(&stacks.ok_or(Errno::INVAL)?.project(&lower)?, at)?;
                self.reviewed = Some(at.into());
                Ok(())
            }
            Cover::Scratch(mode) => {
                let point = self.make(at, FileType::Directory, *mode)?;
                // The mount point may be an image's folder, and not the tmpfs's.
                let foreign = fstat(&point)?.st_dev != self.root_device;
                let spare = foreign.then(|| spare_folder(index, *mode)).transpose()?;
                let folder = spare.as_ref().unwrap_or(&point);
                self.wall.allow(Allow::Change, folder)?;
                attach(&copy_tree(folder)?, &point)
            }
            Cover::Capped(bytes) => {
                let tree = new_tmpfs(*bytes)?;
                attach(&tree, &self.make(at, FileType::Directory, 0o755)?)?;
                Ok(self.wall.allow(Allow::Change, &tree)?)
            }
            Cover::Grant(grant) => {
                let tree = trees.next().ok_or(Errno::BADF)?;
                let kind = FileType::from_raw_mode(fstat(&tree)?.st_mode);
                attach(&tree, &self.make(at, kind, 0o755)?)?;
                let allow = match (kind, grant.access) {
                    (FileType::Socket, _) => Allow::Connect,
                    (_, Access::ReadOnly) => return Ok(()),
                    (FileType::Directory, _) => Allow::Change,
                    _ => Allow::Write,
                };
                Ok(self.wall.allow(allow, &tree)?)
            }
            Cover::Cache(_) => {
                let tree = layered(trees.next().ok_or(Errno::BADF)?, index)?;
                attach(&tree, &self.make(at, FileType::Directory, 0o755)?)?;
                Ok(self.wall.allow(Allow::Change, &tree)?)
            }
            Cover::Beneath(_) => underlay(trees.next().ok_or(Errno::BADF)?, &self.find(at)?, index),
            Cover::Pin => self.find(at).and_then(|target| attach(&copy_tree(&target)?, &target)),
            Cover::Freeze => self.find(at).and_then(|target| attach_read_only(&target, &target)),
            Cover::EmptyFolder => attach_read_only(&open_path(EMPTY)?, &self.find(at)?),
            Cover::StandIn { contents, length, mode } => {
                let target = self.find(at)?;
                write_file(Path::new(STAND_IN), contents, *mode)?.set_len(*length)?;
                let attached = attach_read_only(&open_path(STAND_IN)?, &target);
                unlinkat(self.root, STAND_IN, AtFlags::empty())?;
                attached
            }
        }
    }

    fn attach_stored(&mut self, tree: &OwnedFd, at: &Path) -> io::Result<()> {
        attach(tree, &self.make(at, FileType::Directory, 0o755)?)?;
        self.stored.push((at.into(), storage::mount_of(tree)?));
        Ok(self.wall.allow(Allow::Change, tree)?)
    }

    /// Something to protect. A link that has appeared on the way would send the mount elsewhere.
    fn find(&self, path: &Path) -> io::Result<OwnedFd> {
        Ok(self.resolve(path, ResolveFlags::NO_SYMLINKS)?)
    }

    /// A mount point, which is created where that leaves nothing behind on the host.
    fn make(&self, path: &Path, kind: FileType, mode: u32) -> io::Result<OwnedFd> {
        let existing = || self.resolve(path, ResolveFlags::NO_MAGICLINKS);
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
            return self.root.try_clone();
        };
        if self.stored.iter().any(|(top, _)| parent.starts_with(top)) {
            let parent = self.make(parent, FileType::Directory, 0o755)?;
            let mount = storage::mount_of(&parent)?;
            let is_own =
                |(top, id): &(PathBuf, u64)| *id == mount && self.reviewed.as_ref() != Some(top);
            if self.stored.iter().any(is_own) {
                return storage::mount_point(&parent, name, kind, mode);
            }
        }
        match existing() {
            Err(Errno::NOENT) => {}
            found => return Ok(found?),
        }
        let parent = self.make(parent, FileType::Directory, 0o755)?;
        if fstat(&parent)?.st_dev != self.root_device {
            return Err(io::Error::other(
                "it would be created in a folder of the host's; create it there first, or choose \
                 another path",
            ));
        }
        let mode = Mode::from_raw_mode(mode);
        match kind {
            FileType::Directory => mkdirat(&parent, name, mode)?,
            _ => mknodat(&parent, name, FileType::RegularFile, mode, 0)?,
        }
        Ok(existing()?)
    }

    fn resolve(&self, path: &Path, flags: ResolveFlags) -> rustix::io::Result<OwnedFd> {
        let (open, resolve) = (OFlags::PATH | OFlags::CLOEXEC, ResolveFlags::IN_ROOT | flags);
        loop {
            match openat2(self.root, path, open, Mode::empty(), resolve) {
                // A `..` in a link met a rename or a mount somewhere on the machine.
                Err(Errno::AGAIN) => {}
                resolved => return resolved,
            }
        }
    }
}

/// `lower` under a writable layer in the tmpfs, or alone where the kernel has no overlays.
fn layered(lower: OwnedFd, index: usize) -> io::Result<OwnedFd> {
    let folders = ["lower", "upper", "work"].map(|part| format!("dev/.{part}-{index}"));
    folders.iter().try_for_each(make_folder)?;
    attach(&lower, &open_path(&folders[0])?)?;
    let [below, upper, work] = folders.each_ref().map(String::as_str);
    let options = [("lowerdir", below), ("upperdir", upper), ("workdir", work), ("userxattr", "")];
    Ok(new_filesystem("overlay", &options).or_else(|_| copy_tree(&lower))?)
}

fn attach_read_only(source: &OwnedFd, target: &OwnedFd) -> io::Result<()> {
    let tree = copy_tree(source)?;
    restrict(Access::ReadOnly).apply(tree.as_fd())?;
    attach(&tree, target)
}

pub(super) fn attach(tree: &OwnedFd, target: &OwnedFd) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(move_mount(tree, "", target, "", flags)?)
}
