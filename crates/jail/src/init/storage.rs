//! Mounts a sandbox's stacks of layers. The folder that holds them all is attached only while the
//! root is built.

use std::ffi::{CString, OsStr};
use std::io;
use std::os::fd::OwnedFd;

use rustix::fs::{
    AtFlags, FileType, Mode, OFlags, RenameFlags, StatxFlags, fstat, mkdirat, mknodat, openat,
    renameat_with, rmdir, statx,
};
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

use super::covers::attach;
use super::root::{make_folder, open_path};
use crate::grant::copy_tree;
use crate::layout::Storage;

/// The names are short, because all of a stack's paths must fit one page.
const LAYERS: &str = "dev/.l";
const OWN: &str = "dev/.o";
const LOWER: &str = "dev/.w";
const PROJECT: &str = "dev/.p";

pub(super) struct Stacks<'a> {
    storage: &'a Storage,
    /// The top of the sandbox's own files.
    own: Option<OwnedFd>,
}

impl<'a> Stacks<'a> {
    pub fn open(storage: &'a Storage, layers: Option<OwnedFd>) -> io::Result<Self> {
        [LAYERS, OWN, LOWER, PROJECT].into_iter().try_for_each(make_folder)?;
        attach(&layers.ok_or(Errno::BADF)?, &open_path(LAYERS)?)?;
        let own = match &storage.own[..] {
            [] => None,
            [only] => Some(open_path(files(only))?),
            [top, below @ ..] => Some(overlay(OWN, top, below.iter().map(|it| files(it)))?),
        };
        Ok(Self { storage, own })
    }

    /// A detached mount of one of the sandbox's own folders.
    pub fn own(&self, name: &str, mode: u32) -> io::Result<OwnedFd> {
        let top = self.own.as_ref().ok_or(Errno::INVAL)?;
        Ok(copy_tree(mount_point(top, name.as_ref(), FileType::Directory, mode)?)?)
    }

    /// A detached mount of the project's stack on top of `workspace`.
    pub fn project(&self, workspace: &OwnedFd) -> io::Result<OwnedFd> {
        let (top, below) = self.storage.project.split_first().ok_or(Errno::INVAL)?;
        attach(workspace, &open_path(LOWER)?)?;
        let below = below.iter().map(|it| files(it)).chain([LOWER.into()]);
        Ok(copy_tree(overlay(PROJECT, top, below)?)?)
    }

    /// Nothing may stay: one folder holds every sandbox's files, another the unmasked workspace.
    pub fn close(self) -> io::Result<()> {
        for folder in [PROJECT, LOWER, OWN, LAYERS] {
            _ = unmount(folder, UnmountFlags::DETACH);
            // This fails for as long as anything is mounted there.
            rmdir(folder)?;
        }
        Ok(())
    }
}

fn files(layer: &str) -> String {
    format!("{LAYERS}/{layer}/files")
}

fn overlay(at: &str, top: &str, below: impl Iterator<Item = String>) -> io::Result<OwnedFd> {
    let below = below.collect::<Vec<_>>().join(":");
    let options = format!(
        "userxattr,index=off,upperdir={},workdir={LAYERS}/{top}/work,lowerdir={below}",
        files(top)
    );
    let flags = MountFlags::NOSUID | MountFlags::NODEV;
    mount("overlay", at, "overlay", flags, CString::new(options)?.as_c_str()).map_err(|errno| {
        io::Error::other(format!(
            "the kernel refused an overlay ({errno}); it needs BULKHEAD_HOME on ext4, XFS or Btrfs \
             and outside the workspace, and a workspace with no mount beneath it"
        ))
    })?;
    Ok(open_path(at)?)
}

/// A mount point in a folder that a sandbox has written to. Anything else of that name, such as a
/// link that would send the mount elsewhere, is moved aside.
pub(super) fn mount_point(
    parent: &OwnedFd,
    name: &OsStr,
    kind: FileType,
    mode: u32,
) -> io::Result<OwnedFd> {
    let kind = if kind.is_dir() { kind } else { FileType::RegularFile };
    let open =
        || openat(parent, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty());
    match open() {
        Ok(found) if FileType::from_raw_mode(fstat(&found)?.st_mode) == kind => return Ok(found),
        Ok(found) => {
            let aside = format!("displaced-{}", fstat(&found)?.st_ino);
            renameat_with(parent, name, parent, aside, RenameFlags::NOREPLACE)?;
        }
        Err(Errno::NOENT) => {}
        Err(errno) => return Err(errno.into()),
    }
    let mode = Mode::from_raw_mode(mode);
    match kind {
        FileType::Directory => mkdirat(parent, name, mode)?,
        _ => mknodat(parent, name, kind, mode, 0)?,
    }
    Ok(open()?)
}

pub(super) fn mount_of(file: &OwnedFd) -> rustix::io::Result<u64> {
    statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID).map(|found| found.stx_mnt_id)
}
