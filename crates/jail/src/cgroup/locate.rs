//! Finds the folders in which a sandbox's cgroups can be made.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::Duration;

use bulkhead_plan::limits::Controller;
use rustix::fs::{Access, access};

use super::settings::Version;
use super::systemd;

pub(super) const BASE: &str = "/sys/fs/cgroup";
pub(super) const FREEZER: &str = "freezer";
/// Where the supervisor moves, because a v2 cgroup cannot have both processes and limited children.
pub(super) const LEAF: &str = "bulkhead.supervisor";

/// One tree of cgroups.
#[derive(Debug)]
pub(super) struct Hierarchy {
    pub version: Version,
    /// On v1, its controllers as the kernel lists them, such as `cpu,cpuacct`.
    pub name: String,
    pub parent: PathBuf,
    pub controllers: Vec<Controller>,
}

/// The text of `/proc/self/cgroup`.
pub(super) fn own_cgroups() -> String {
    let mut text = String::with_capacity(1024);
    _ = File::open("/proc/self/cgroup")
        .and_then(|file| file.take(1 << 16).read_to_string(&mut text));
    text
}

/// Each hierarchy's name, and our path in it.
fn memberships(own: &str) -> impl Iterator<Item = (&str, &str)> {
    own.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/"))
}

fn on_v1(name: &str, controller: Controller) -> bool {
    name.split(',').any(|part| part == Version::V1.name(controller))
}

pub(super) fn v1(own: &str, wanted: &BTreeSet<Controller>, freezer: bool) -> Vec<Hierarchy> {
    let hierarchy = |(name, path): (&str, &str)| {
        let controllers: Vec<_> = wanted.iter().copied().filter(|c| on_v1(name, *c)).collect();
        if controllers.is_empty() && !(freezer && name == FREEZER) {
            return None;
        }
        let mut parent = Path::new(BASE).join(name).join(path);
        if !path.is_empty() && !parent.exists() {
            parent = from_mount_table(name, path)?;
        }
        Some(Hierarchy { version: Version::V1, name: name.into(), parent, controllers })
    };
    memberships(own).filter_map(hierarchy).collect()
}

/// A container often has only its own part of a hierarchy mounted.
fn from_mount_table(name: &str, path: &str) -> Option<PathBuf> {
    let first = name.split(',').next()?;
    fs::read_to_string("/proc/self/mountinfo").ok()?.lines().find_map(|line| {
        let (mount, filesystem) = line.split_once(" - cgroup ")?;
        filesystem.split([' ', ',']).find(|option| *option == first)?;
        let mut fields = mount.split(' ').skip(3);
        let rest = Path::new(path).strip_prefix(fields.next()?.trim_start_matches('/')).ok()?;
        Some(Path::new(fields.next()?).join(rest))
    })
}

/// Our own v2 cgroup if it can take limited children, else a new scope from systemd.
pub(super) fn v2(own: &str, wanted: &BTreeSet<Controller>, scope: &str) -> Option<Hierarchy> {
    let not_on_v1 = |c: &Controller| !memberships(own).any(|(name, _)| on_v1(name, *c));
    let wanted: Vec<_> = wanted.iter().copied().filter(not_on_v1).collect();
    wanted.first()?;
    if !Path::new(BASE).join("cgroup.controllers").exists() {
        return None;
    }
    prepare(own, &wanted).or_else(|| {
        systemd::enter_scope(scope).ok()?;
        prepare(&own_cgroups(), &wanted)
    })
}

fn prepare(own: &str, wanted: &[Controller]) -> Option<Hierarchy> {
    let (_, path) = memberships(own).find(|(name, _)| name.is_empty())?;
    let mut parent = Path::new(BASE).join(path);
    if parent.ends_with(LEAF) {
        parent.pop();
    }
    access(parent.join("cgroup.procs"), Access::WRITE_OK).ok()?;
    let listed = |file: &str| -> Vec<Controller> {
        let text = fs::read_to_string(parent.join(file)).unwrap_or_default();
        let has = |c: &Controller| text.split_whitespace().any(|name| name == Version::V2.name(*c));
        wanted.iter().copied().filter(has).collect()
    };
    let mut controllers = listed("cgroup.subtree_control");
    if controllers.len() < wanted.len() {
        controllers = listed("cgroup.controllers");
        controllers.first()?;
        enable(&parent, &controllers).ok()?;
    }
    Some(Hierarchy { version: Version::V2, name: String::new(), parent, controllers })
}

/// In a container whose processes are at the top of its v2 cgroup, moves them all into a child, so
/// that any of them can make sandboxes with limits. Elsewhere it does nothing. A failure shows
/// when a sandbox needs the limits.
pub fn vacate_container_cgroup() {
    let top = Path::new(BASE);
    let at_top = memberships(&own_cgroups()).any(|it| it == ("", ""));
    if !at_top || !top.join("cgroup.type").exists() {
        return;
    }
    let read = |file| fs::read_to_string(top.join(file)).unwrap_or_default();
    let offered = read("cgroup.controllers");
    let mut controllers =
        vec![Controller::Memory, Controller::Cpu, Controller::Pids, Controller::Io];
    controllers.retain(|c| offered.split_whitespace().any(|name| name == Version::V2.name(*c)));
    // The runtime may add a process, such as a probe, until a controller is enabled.
    for _ in 0..100 {
        if fs::create_dir_all(top.join(LEAF)).is_err() {
            return;
        }
        for pid in read("cgroup.procs").lines() {
            _ = write(top.join(LEAF).join("cgroup.procs"), pid);
        }
        match enable(top, &controllers) {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                sleep(Duration::from_millis(10));
            }
            _ => return,
        }
    }
}

fn write(file: PathBuf, text: &str) -> io::Result<()> {
    File::options().write(true).open(file)?.write_all(text.as_bytes())
}

fn enable(parent: &Path, controllers: &[Controller]) -> io::Result<()> {
    // Only the machine's root cgroup, which has no type, is free of the rule on processes.
    if parent.join("cgroup.type").exists() {
        let us = std::process::id().to_string();
        if fs::read_to_string(parent.join("cgroup.procs"))?.lines().any(|pid| pid != us) {
            return Err(io::ErrorKind::ResourceBusy.into());
        }
        fs::create_dir_all(parent.join(LEAF))?;
        write(parent.join(LEAF).join("cgroup.procs"), &us)?;
    }
    let names: Vec<_> = controllers.iter().map(|c| format!("+{}", Version::V2.name(*c))).collect();
    write(parent.join("cgroup.subtree_control"), &names.join(" "))
}
