//! Limits through cgroups, on v2, v1 or a mix. A sandbox's cgroups are always made beneath the
//! caller's own, or in a scope that systemd delegates.

mod freezer;
mod locate;
mod nest;
mod settings;
mod systemd;

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ffi::{CString, OsStr};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, SystemTime};

use bulkhead_plan::Limits;
use bulkhead_plan::limits::Controller;
use rustix::fs::{
    AtFlags, CWD, Dir, FlockOperation, Mode, OFlags, flock, mkdir, openat, rmdir, statat,
};
use rustix::io::Errno;
use rustix::process::{Pid, getpid, test_kill_process};

pub use self::freezer::Remains;
use self::locate::Hierarchy;
pub use self::locate::vacate_container_cgroup;
pub use self::nest::join_as_supervisor;
pub(crate) use self::settings::FIRST_PERIOD;
use self::settings::{Setting, Version};
use crate::error::{Error, Result, Step};
use crate::layout::{Layout, Node};

const PREFIX: &str = "bulkhead-";

/// Which limits a jail enforces.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Enforcement {
    /// The controllers in force.
    pub enforced: BTreeSet<Controller>,
    /// The controllers that the limits need and this host did not give.
    pub missing: BTreeSet<Controller>,
    /// Whether any of those in force is on cgroup v1.
    pub v1: bool,
}

impl Enforcement {
    /// What a user does to get the missing controllers.
    pub const FIX: &str = "run it in a systemd login session, or in a cgroup delegated to you \
                           (`systemd-run --user --scope -p Delegate=yes bulkhead ...`), or as root";

    /// The missing controllers, in words.
    pub fn missing_names(&self) -> String {
        let names: Vec<_> = self.missing.iter().map(|c| Version::V2.name(*c)).collect();
        names.join(", ")
    }
}

/// What a sandbox's cgroups have counted. Zero where a controller is missing.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Counters {
    /// User and system time.
    pub cpu: Duration,
    /// Time spent waiting for the quota, summed over cores.
    pub throttled: Duration,
    /// The most memory in use at once.
    pub peak_bytes: u64,
    /// Processes killed for lack of memory.
    pub oom_kills: u64,
    /// Forks refused by the process limit.
    pub refused_forks: u64,
}

/// One cgroup of ours. It is locked for as long as we hold it, which tells it from a stale one.
#[derive(Debug)]
struct Group {
    hierarchy: Hierarchy,
    path: PathBuf,
    folder: OwnedFd,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Quota {
    First,
    Settled,
    Lifted,
}

/// A sandbox's cgroups. They are removed on drop, so the sandbox must be gone by then.
#[derive(Debug)]
pub(crate) struct Cgroups {
    limits: Limits,
    name: String,
    own: String,
    wanted: BTreeSet<Controller>,
    groups: Vec<Group>,
    quota: Cell<Quota>,
    /// Whether a freezer is wanted. Every v2 cgroup is one.
    pub pausable: bool,
    /// Whether there may be cgroups within ours.
    nests: bool,
    /// The one of those that init is born in, on v2.
    leaf: Option<OwnedFd>,
}

impl Cgroups {
    pub fn new(limits: &Limits) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        // The time keeps apart supervisors that have one pid in different PID namespaces.
        let nanos = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().subsec_nanos();
        let count = COUNT.fetch_add(1, Ordering::Relaxed);
        Self {
            limits: limits.clone(),
            name: format!("{PREFIX}{}-{count}-{nanos:x}", getpid().as_raw_pid()),
            own: locate::own_cgroups(),
            wanted: settings::controllers(limits),
            groups: Vec::new(),
            quota: Cell::new(Quota::First),
            pausable: false,
            nests: false,
            leaf: None,
        }
    }

    pub fn make_v2(&mut self) -> Result<()> {
        locate::v2(&self.own, &self.wanted, &self.name).map_or(Ok(()), |found| self.make(found))
    }

    pub fn make_v1(&mut self) -> Result<()> {
        let freezer = self.pausable && self.birthplace().is_none();
        let found = locate::v1(&self.own, &self.wanted, freezer);
        found.into_iter().try_for_each(|found| self.make(found))
    }

    /// A hierarchy that we may not write to is left out. Any other failure is an error.
    fn make(&mut self, hierarchy: Hierarchy) -> Result<()> {
        let path = hierarchy.parent.join(&self.name);
        match mkdir(&path, Mode::from_raw_mode(0o755)) {
            Err(Errno::ACCESS | Errno::PERM | Errno::ROFS | Errno::NOENT) => return Ok(()),
            made => made.step(format_args!("create the cgroup {}", path.display()))?,
        }
        let folder = lock(CWD, &path).step(format_args!("open the cgroup {}", path.display()))?;
        let group = self.groups.push_mut(Group { hierarchy, path, folder });
        for controller in &group.hierarchy.controllers {
            for setting in settings::initial(group.hierarchy.version, *controller, &self.limits) {
                group
                    .set(&setting)
                    .step(format_args!("set {} to {}", setting.file, setting.value))?;
            }
        }
        Ok(())
    }

    pub fn enforcement(&self) -> Enforcement {
        let hierarchies = || self.groups.iter().map(|group| &group.hierarchy);
        let enforced: BTreeSet<_> = hierarchies().flat_map(|h| &h.controllers).copied().collect();
        let v1 = hierarchies().any(|hierarchy| hierarchy.version == Version::V1);
        Enforcement { missing: &self.wanted - &enforced, enforced, v1 }
    }

    /// Refuses to go on without a limit that the user set.
    pub fn check_required(&self) -> Result<()> {
        let mut lacking = self.enforcement();
        lacking.missing.retain(|controller| self.limits.required.contains(controller));
        if lacking.missing.is_empty() {
            return Ok(());
        }
        Err(Error::Unenforceable(format!(
            "cannot enforce the limit that you set: there is no writable cgroup for {}; {}",
            lacking.missing_names(),
            Enforcement::FIX
        )))
    }

    pub fn birthplace(&self) -> Option<BorrowedFd<'_>> {
        let own = || self.of_version(Version::V2).next().map(|group| &group.folder);
        self.leaf.as_ref().or_else(own).map(AsFd::as_fd)
    }

    /// Init joins through these. A thread that moves itself avoids the kernel's global lock.
    pub fn open_v1_tasks(&self) -> Result<Vec<OwnedFd>> {
        let open =
            |group: &Group| open_at(&group.folder, "tasks", OFlags::WRONLY).step("open a cgroup");
        self.of_version(Version::V1).map(open).collect()
    }

    /// Shows the sandbox its own cgroups, read-only, where runtimes look for them.
    pub fn reveal(&self, layout: &mut Layout) {
        let base = Path::new(locate::BASE);
        layout.add("/sys/fs", Node::Folder);
        if self.of_version(Version::V1).next().is_none() {
            let own = self.groups.first().map(|group| Node::HostFolder(group.path.clone()));
            return layout.add(base, own.unwrap_or(Node::Folder));
        }
        layout.add(base, Node::Folder);
        for Group { hierarchy, path, .. } in self.of_version(Version::V1) {
            layout.add(base.join(&hierarchy.name), Node::HostFolder(path.clone()));
            for alias in hierarchy.name.split(',').filter(|alias| *alias != hierarchy.name) {
                layout.add(base.join(alias), Node::Link(hierarchy.name.clone().into()));
            }
        }
    }

    /// Ends the long first period. A failure leaves the same share in force, at a coarser grain.
    pub fn settle_quota(&self) {
        if self.quota.get() == Quota::First {
            self.change_quota(Quota::Settled, settings::steady_quota);
        }
    }

    /// Begins the first period again, after [`Cgroups::lift_quota`].
    pub fn restore_quota(&self) -> Result<()> {
        self.quota.set(Quota::First);
        let Some(group) = self.with(Controller::Cpu) else { return Ok(()) };
        let settings = settings::initial(group.hierarchy.version, Controller::Cpu, &self.limits);
        settings.iter().try_for_each(|setting| group.set(setting)).step("set the CPU quota")
    }

    /// Only for a sandbox that is being killed, or whose guest is booting.
    pub fn lift_quota(&self) {
        if self.quota.get() != Quota::Lifted {
            self.change_quota(Quota::Lifted, |version, _| settings::no_quota(version));
        }
    }

    fn change_quota(&self, to: Quota, settings: impl Fn(Version, u32) -> Vec<Setting>) {
        self.quota.set(to);
        if let Some((group, millicpus)) = self.with(Controller::Cpu).zip(self.limits.millicpus) {
            _ = settings(group.hierarchy.version, millicpus).iter().try_for_each(|s| group.set(s));
        }
    }

    pub fn counters(&self) -> Counters {
        let mut counters = Counters::default();
        if let Some(group) = self.with(Controller::Memory) {
            let (peak, events) = match group.hierarchy.version {
                Version::V1 => ("memory.max_usage_in_bytes", "memory.oom_control"),
                Version::V2 => ("memory.peak", "memory.events"),
            };
            counters.peak_bytes = group.read(peak).trim().parse().unwrap_or(0);
            counters.oom_kills = field(&group.read(events), "oom_kill");
        }
        if let Some(group) = self.with(Controller::Cpu) {
            let stat = group.read("cpu.stat");
            counters.cpu = Duration::from_micros(field(&stat, "usage_usec"));
            counters.throttled = Duration::from_micros(field(&stat, "throttled_usec"))
                + Duration::from_nanos(field(&stat, "throttled_time"));
        }
        if let Some(group) = self.with(Controller::Pids) {
            counters.refused_forks = field(&group.read("pids.events"), "max");
        }
        counters
    }

    /// The memory in use now, less the cache that the kernel would drop first.
    pub fn memory_bytes(&self) -> Option<u64> {
        let group = self.with(Controller::Memory)?;
        let usage = match group.hierarchy.version {
            Version::V1 => "memory.usage_in_bytes",
            Version::V2 => "memory.current",
        };
        let all = std::fs::read_to_string(group.path.join("memory.stat")).unwrap_or_default();
        Some(
            group
                .read(usage)
                .trim()
                .parse::<u64>()
                .ok()?
                .saturating_sub(field(&all, "inactive_file")),
        )
    }

    /// Removes the cgroups of supervisors that were killed. One in use cannot be removed.
    pub fn sweep(&mut self) {
        for group in &self.groups {
            // A folder has two links, and one more for each child. Usually ours is the only one.
            if statat(&group.folder, "..", AtFlags::empty()).is_ok_and(|it| it.st_nlink == 3) {
                continue;
            }
            let Ok(parent) = open_at(&group.folder, "..", OFlags::DIRECTORY) else { continue };
            let Ok(mut entries) = Dir::new(parent) else { continue };
            while let Some((Ok(entry), Ok(parent))) = entries.read().zip(Some(entries.fd())) {
                let name = entry.file_name();
                let owner = name.to_str().ok().and_then(|name| name.strip_prefix(PREFIX));
                let owner = owner.and_then(|rest| rest.split('-').next()?.parse::<u32>().ok());
                let owner = owner.and_then(|pid| Pid::from_raw(pid.try_into().ok()?));
                if owner.is_some_and(|pid| test_kill_process(pid) == Err(Errno::SRCH)) {
                    let stale = group.hierarchy.parent.join(OsStr::from_bytes(name.to_bytes()));
                    if let Ok(_lock) = lock(parent, name) {
                        nest::bottom_up(&stale).iter().for_each(|folder| _ = rmdir(folder));
                    }
                }
            }
        }
    }

    pub fn folders(&self) -> Vec<CString> {
        let within = |path: PathBuf| if self.nests { nest::bottom_up(&path) } else { vec![path] };
        let paths = self.paths().into_iter().flat_map(within);
        paths.filter_map(|path| CString::new(path.as_os_str().as_bytes()).ok()).collect()
    }

    /// Leaves their removal to someone else.
    pub fn forget(&mut self) {
        self.groups.clear();
    }

    fn with(&self, controller: Controller) -> Option<&Group> {
        self.groups.iter().find(|group| group.hierarchy.controllers.contains(&controller))
    }

    fn of_version(&self, version: Version) -> impl Iterator<Item = &Group> {
        self.groups.iter().filter(move |group| group.hierarchy.version == version)
    }
}

impl Drop for Cgroups {
    fn drop(&mut self) {
        self.folders().iter().for_each(|folder| _ = rmdir(folder));
    }
}

impl Group {
    fn set(&self, setting: &Setting) -> io::Result<()> {
        let file = open_at(&self.folder, setting.file, OFlags::WRONLY);
        match file.and_then(|file| rustix::io::write(file, setting.value.as_bytes())) {
            Err(errno) if Some(errno) != setting.harmless => Err(errno.into()),
            _ => Ok(()),
        }
    }

    /// The start of a file, or nothing where this kernel lacks it.
    fn read(&self, file: &str) -> String {
        let mut text = [0; 512];
        let file = open_at(&self.folder, file, OFlags::RDONLY);
        let length = file.and_then(|file| rustix::io::read(file, &mut text)).unwrap_or(0);
        String::from_utf8_lossy(&text[..length]).into_owned()
    }
}

fn open_at(
    folder: impl AsFd,
    path: impl rustix::path::Arg,
    flags: OFlags,
) -> rustix::io::Result<OwnedFd> {
    openat(folder, path, flags | OFlags::CLOEXEC, Mode::empty())
}

fn lock(parent: impl AsFd, path: impl rustix::path::Arg) -> rustix::io::Result<OwnedFd> {
    let folder = open_at(parent, path, OFlags::DIRECTORY)?;
    flock(&folder, FlockOperation::NonBlockingLockExclusive).map(|()| folder)
}

fn field(text: &str, key: &str) -> u64 {
    let value = text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' '));
    value.and_then(|value| value.parse().ok()).unwrap_or(0)
}
