//! The mounts that only an image needs.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use bulkhead_plan::Access;
use bulkhead_sys::landlock::Allow;
use rustix::fs::{Mode, OFlags, ResolveFlags, mkdir, openat2};
use rustix::process::{fchdir, umask};

use super::confine::Wall;
use super::covers::attach;
use super::root::{new_filesystem, open_path, set_read_only, switch_roots};
use crate::error::{Result, Step};
use crate::grant::{copy_tree, restrict};

/// A new folder in the tmpfs, out of the way. `index` tells it from the others.
pub(super) fn spare_folder(index: usize, mode: u32) -> io::Result<OwnedFd> {
    let path = format!("dev/.spare-{index}");
    mkdir(&path, Mode::from_raw_mode(mode))?;
    Ok(open_path(&path)?)
}

/// Mounts on `folder` an overlay of itself and `lower`. With no writable layer, nothing is ever
/// copied up, so it does not matter who owns the files.
pub(super) fn underlay(lower: OwnedFd, folder: &OwnedFd, index: usize) -> io::Result<()> {
    attach(&lower, &spare_folder(index, 0o755)?)?;
    let layers = format!("proc/self/fd/{}:dev/.spare-{index}", folder.as_raw_fd());
    let tree = new_filesystem("overlay", &[("lowerdir", &layers)]).map_err(|errno| {
        io::Error::other(format!(
            "an image needs overlayfs, which failed ({errno}); root needs Linux 5.19 or later, \
             and BULKHEAD_HOME must be on a local filesystem"
        ))
    })?;
    restrict(Access::ReadOnly).apply(tree.as_fd())?;
    attach(&tree, folder)
}

/// The writable root of a build.
pub(super) struct BuildRoot {
    pub tree: OwnedFd,
    dev: OwnedFd,
}

impl BuildRoot {
    /// Mounts it inside the usual root, and that root's kernel folders inside it.
    pub fn new(tree: OwnedFd, wall: &Wall) -> io::Result<Self> {
        mkdir("build", Mode::RWXU)?;
        attach(&tree, &open_path("build")?)?;
        let carry = |name: &str| -> io::Result<OwnedFd> {
            let flags = OFlags::PATH | OFlags::CLOEXEC;
            let point = openat2(&tree, name, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?;
            let copy = copy_tree(open_path(name)?)?;
            attach(&copy, &point).map(|()| copy)
        };
        let dev = carry("dev")?;
        carry("proc")?;
        set_read_only(&carry("sys")?, true)?;
        wall.allow(Allow::Change, &tree)?;
        Ok(Self { tree, dev })
    }

    /// Moves on into it, from the usual root.
    pub fn enter(self) -> Result<()> {
        set_read_only(&self.dev, true).and(fchdir(&self.tree)).step("enter the image")?;
        // What a build makes does not depend on who started it.
        umask(Mode::WGRP | Mode::WOTH);
        switch_roots()
    }
}
