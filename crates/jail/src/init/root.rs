//! Builds the sandbox's root and moves into it.
//!
//! One tmpfs is both the root, seen read-only, and the scratch folders, which are writable
//! mounts of its parts. While it is built it is the working directory: a relative path is the
//! sandbox's, and an absolute one is still the host's.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use bulkhead_plan::Access;
use bulkhead_sys::landlock::Allow;
use bulkhead_sys::mount::Change;
use rustix::fs::{CWD, FileType, Mode, OFlags, mkdir, mknodat, open, symlink};
use rustix::io::Errno;
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags as Attr, MountFlags, MountPropagationFlags,
    MoveMountFlags, UnmountFlags, fsconfig_create, fsconfig_set_string, fsmount, fsopen, mount,
    mount_bind, mount_bind_recursive, mount_change, move_mount, unmount,
};
use rustix::process::{chdir, fchdir, pivot_root, umask};

use super::confine::Wall;
use super::covers::Coverer;
use super::image::BuildRoot;
use crate::error::{Error, Result, Step};
use crate::grant::restrict;
use crate::layout::{Layout, Node, Placed};
use crate::userns;

/// An empty, read-only folder that masks others.
pub(super) const EMPTY: &str = "dev/.empty";

const DEVICES: [&str; 6] =
    ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"];
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("dev/fd", "/proc/self/fd"),
    ("dev/stdin", "/proc/self/fd/0"),
    ("dev/stdout", "/proc/self/fd/1"),
    ("dev/stderr", "/proc/self/fd/2"),
    ("dev/ptmx", "pts/ptmx"),
];

/// They show the host's memory, keys, timers, boot arguments or activity, or act on the host.
const MASKED_FILES: [&str; 10] = [
    "proc/cmdline",
    "proc/interrupts",
    "proc/kallsyms",
    "proc/kcore",
    "proc/keys",
    "proc/latency_stats",
    "proc/sched_debug",
    "proc/sysrq-trigger",
    "proc/timer_list",
    "proc/timer_stats",
];
/// They describe and drive the host's hardware.
const MASKED_FOLDERS: [&str; 3] = ["proc/acpi", "proc/asound", "proc/scsi"];

/// A root that has all but its covers.
pub(super) struct Root {
    root: OwnedFd,
    callers_umask: Mode,
}

impl Root {
    pub fn build(layout: &Layout, wall: &Wall) -> Result<Self> {
        let callers_umask = umask(Mode::empty());
        let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
        mount_change("/", private).step("detach from the host's mounts")?;
        let root = new_root(layout.scratch_bytes).step("mount the root tmpfs")?;

        for folder in ["dev", "dev/pts", "proc", EMPTY] {
            make_folder(folder).step(format_args!("create /{folder}"))?;
        }
        for node in &layout.root {
            place(node).step(format_args!("add {}", node.at.display()))?;
        }
        // One call restricts all that the host has given so far. The root itself is not done yet.
        restrict(Access::ReadOnly).apply(root.as_fd()).step("make the host's folders read-only")?;
        mount_proc(wall)?;
        set_read_only(&root, false).step("reopen the root")?;
        mount_dev(wall).step("set up /dev")?;
        for Placed { at, what } in &layout.root {
            if let Node::Device(source) = what {
                mount_bind(source, inside(at)).step(format_args!("add {}", at.display()))?;
            }
        }
        Ok(Self { root, callers_umask })
    }

    pub fn cover_and_enter(
        self,
        layout: &Layout,
        mut trees: Vec<OwnedFd>,
        wall: &Wall,
    ) -> Result<()> {
        let Self { root, callers_umask } = self;
        let build = layout.build_root.as_ref().map(|_| BuildRoot::new(trees.remove(0), wall));
        let build = build.transpose().step("mount the image")?;
        let covered = build.as_ref().map_or(&root, |build| &build.tree);
        Coverer::new(covered, wall).step("examine the root")?.cover_all(layout, trees)?;
        set_read_only(&root, true).step("make the root read-only")?;
        wall.allow(Allow::Read, &root).step("add a Landlock rule for the root")?;

        switch_roots()?;
        umask(callers_umask);
        build.map_or(Ok(()), BuildRoot::enter)
    }
}

/// Makes the working directory the root. The old one ends up stacked on it, and is then dropped
/// with all beneath it.
pub(super) fn switch_roots() -> Result<()> {
    pivot_root(".", ".").step("switch roots")?;
    unmount(".", UnmountFlags::DETACH).and(chdir("/")).step("drop the old root")
}

/// A new filesystem, not yet attached anywhere.
pub(super) fn new_filesystem(kind: &str, options: &[(&str, &str)]) -> rustix::io::Result<OwnedFd> {
    let context = fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    for (key, value) in options {
        match *value {
            "" => rustix::mount::fsconfig_set_flag(&context, *key)?,
            value => fsconfig_set_string(&context, *key, value)?,
        }
    }
    fsconfig_create(&context)?;
    fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, restrict(Access::ReadWrite).set)
}

pub(super) fn new_tmpfs(bytes: u64) -> rustix::io::Result<OwnedFd> {
    // Empty files cost kernel memory too, about a kilobyte each.
    let (size, inodes) = (bytes.max(1).to_string(), (bytes / 2048 + 1024).to_string());
    new_filesystem("tmpfs", &[("mode", "755"), ("size", &size), ("nr_inodes", &inodes)])
}

fn new_root(bytes: u64) -> rustix::io::Result<OwnedFd> {
    let root = new_tmpfs(bytes)?;
    // A mount on top of `/` hides nothing from us: lookups still start beneath it.
    move_mount(&root, "", CWD, "/", MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
    fchdir(&root).map(|()| root)
}

pub(super) fn set_read_only(root: &OwnedFd, on: bool) -> rustix::io::Result<()> {
    let (flag, none) = (Attr::MOUNT_ATTR_RDONLY, Attr::empty());
    let (set, clear) = if on { (flag, none) } else { (none, flag) };
    Change { set, clear, recursive: false, idmap: None }.apply(root.as_fd())
}

fn place(Placed { at, what }: &Placed<Node>) -> std::io::Result<()> {
    let at = inside(at);
    match what {
        Node::Folder => make_folder(at)?,
        Node::File(contents) => drop(write_file(at, contents, 0o644)?),
        Node::Link(target) => symlink(target, at)?,
        Node::HostFolder(source) => {
            make_folder(at).and_then(|()| mount_bind_recursive(source, at))?
        }
        Node::HostFile(source) => make_file(at).and_then(|()| mount_bind(source, at))?,
        // It is mounted once the rest has lost its devices.
        Node::Device(_) => make_file(at)?,
    }
    Ok(())
}

fn mount_proc(wall: &Wall) -> Result<()> {
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    mount("proc", "proc", "proc", flags, None).map_err(|errno| match errno {
        Errno::PERM => userns::explain_proc(errno),
        _ => Error::Step { step: "mount /proc".into(), source: errno.into() },
    })?;
    open(
        "proc/sys/net/ipv4/ip_unprivileged_port_start",
        OFlags::WRONLY | OFlags::CLOEXEC,
        Mode::empty(),
    )
    .and_then(|setting| rustix::io::write(setting, b"0"))
    .step("open the ports below 1024")?;

    let files = MASKED_FILES.map(|path| ("/dev/null", path));
    for (mask, path) in files.into_iter().chain(MASKED_FOLDERS.map(|path| (EMPTY, path))) {
        match mount_bind(mask, path) {
            Err(Errno::NOENT) => {}
            masked => masked.step(format_args!("mask /{path}"))?,
        }
    }
    mount_bind("proc/sys", "proc/sys")
        .and_then(|()| restrict(Access::ReadOnly).apply(open_path("proc/sys")?.as_fd()))
        .step("make /proc/sys read-only")?;
    open_path("proc")
        .and_then(|proc| wall.allow(Allow::Write, proc))
        .step("add a Landlock rule for /proc")
}

fn mount_dev(wall: &Wall) -> rustix::io::Result<()> {
    for device in DEVICES {
        make_file(&device[1..])?;
        mount_bind(device, &device[1..])?;
    }
    for (at, target) in DEVICE_LINKS {
        symlink(target, at)?;
    }
    let options = c"newinstance,ptmxmode=0666,mode=0620,max=256";
    mount("devpts", "dev/pts", "devpts", MountFlags::NOSUID | MountFlags::NOEXEC, options)?;
    wall.allow(Allow::Devices, open_path("dev")?)
}

/// A path in the sandbox, as seen from its root.
pub(super) fn inside(path: &Path) -> &Path {
    path.strip_prefix("/").unwrap_or(path)
}

pub(super) fn open_path(path: impl rustix::path::Arg) -> rustix::io::Result<OwnedFd> {
    open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
}

pub(super) fn make_folder(path: impl rustix::path::Arg) -> rustix::io::Result<()> {
    mkdir(path, Mode::from_raw_mode(0o755))
}

fn make_file(path: impl rustix::path::Arg) -> rustix::io::Result<()> {
    mknodat(CWD, path, FileType::RegularFile, Mode::from_raw_mode(0o644), 0)
}

pub(super) fn write_file(
    path: &Path,
    contents: &[u8],
    mode: u32,
) -> std::io::Result<std::fs::File> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let mut file = std::fs::File::from(open(path, flags, Mode::from_raw_mode(mode))?);
    std::io::Write::write_all(&mut file, contents).map(|()| file)
}
