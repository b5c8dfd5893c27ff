//! Limits as the files and values that each cgroup version takes.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use bulkhead_plan::Limits;
use bulkhead_plan::limits::Controller;
use rustix::io::Errno;

/// The quota's first period is long, so that a short command spends a whole second's share at
/// full speed. Later ones are short, so that a long command never stalls noticeably.
pub(crate) const FIRST_PERIOD: Duration = Duration::from_secs(1);
const STEADY_PERIOD: Duration = Duration::from_millis(100);
const DEFAULT_WEIGHT: u32 = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Version {
    V1,
    V2,
}

impl Version {
    pub fn name(self, controller: Controller) -> &'static str {
        match (controller, self) {
            (Controller::Memory, _) => "memory",
            (Controller::Cpu, _) => "cpu",
            (Controller::Pids, _) => "pids",
            (_, Self::V1) => "blkio",
            (_, Self::V2) => "io",
        }
    }
}

/// One write.
#[derive(Debug)]
pub(super) struct Setting {
    pub file: &'static str,
    pub value: String,
    /// The one failure that leaves the limit intact.
    pub harmless: Option<Errno>,
}

fn set(file: &'static str, value: impl ToString) -> Setting {
    Setting { file, value: value.to_string(), harmless: None }
}

impl Setting {
    fn unless(self, errno: Errno) -> Self {
        Self { harmless: Some(errno), ..self }
    }
}

/// The controllers that `limits` needs.
pub(super) fn controllers(limits: &Limits) -> BTreeSet<Controller> {
    let needs = [
        (Controller::Memory, limits.memory.or(limits.memory_soft).is_some()),
        (Controller::Cpu, limits.millicpus.is_some() || limits.cpu_weight != DEFAULT_WEIGHT),
        (Controller::Pids, limits.pids.is_some()),
        (Controller::Io, limits.io_read.or(limits.io_write).is_some()),
    ];
    needs.into_iter().filter_map(|(controller, needed)| needed.then_some(controller)).collect()
}

pub(super) fn initial(version: Version, controller: Controller, limits: &Limits) -> Vec<Setting> {
    match controller {
        Controller::Memory => memory(version, limits),
        Controller::Cpu => cpu(version, limits),
        // Init is not one of the user's processes.
        Controller::Pids => {
            limits.pids.iter().map(|n| set("pids.max", u64::from(*n) + 1)).collect()
        }
        _ => disks().iter().flat_map(|disk| io(version, limits, disk)).collect(),
    }
}

fn memory(version: Version, limits: &Limits) -> Vec<Setting> {
    // The swap files are missing from a kernel that has no swap, or does not count it.
    let mut settings = match (limits.memory, version) {
        (None, _) => Vec::new(),
        (Some(bytes), Version::V2) => {
            vec![set("memory.max", bytes), set("memory.swap.max", 0).unless(Errno::NOENT)]
        }
        (Some(bytes), Version::V1) => vec![
            set("memory.limit_in_bytes", bytes),
            set("memory.memsw.limit_in_bytes", bytes).unless(Errno::NOENT),
            set("memory.swappiness", 0),
        ],
    };
    settings.extend(limits.memory_soft.or(limits.memory).map(|bytes| match version {
        Version::V2 => set("memory.low", bytes),
        Version::V1 => set("memory.soft_limit_in_bytes", bytes).unless(Errno::OPNOTSUPP),
    }));
    settings
}

fn cpu(version: Version, limits: &Limits) -> Vec<Setting> {
    let mut settings = vec![match version {
        Version::V2 => set("cpu.weight", limits.cpu_weight),
        Version::V1 => set("cpu.shares", u64::from(limits.cpu_weight) * 1024 / 100),
    }];
    settings.extend(limits.millicpus.into_iter().flat_map(|m| quota(version, m, FIRST_PERIOD)));
    settings
}

fn quota(version: Version, millicpus: u32, period: Duration) -> Vec<Setting> {
    let period = period.as_micros();
    let quota = period * u128::from(millicpus) / 1000;
    match version {
        Version::V2 => vec![set("cpu.max", format!("{quota} {period}"))],
        // v1 refuses a quota above an ancestor's, which then binds in its place.
        Version::V1 => vec![
            set("cpu.cfs_period_us", period),
            set("cpu.cfs_quota_us", quota.max(1000)).unless(Errno::INVAL),
        ],
    }
}

/// The quota shrinks before the period does, so the share is never too large in between.
pub(super) fn steady_quota(version: Version, millicpus: u32) -> Vec<Setting> {
    quota(version, millicpus, STEADY_PERIOD).into_iter().rev().collect()
}

pub(super) fn no_quota(version: Version) -> Vec<Setting> {
    vec![match version {
        Version::V2 => set("cpu.max", "max"),
        Version::V1 => set("cpu.cfs_quota_us", -1),
    }]
}

fn io(version: Version, limits: &Limits, disk: &str) -> Vec<Setting> {
    let directions = [
        (limits.io_read, "rbps", "blkio.throttle.read_bps_device"),
        (limits.io_write, "wbps", "blkio.throttle.write_bps_device"),
    ];
    let setting = |(rate, key, v1_file): (Option<u64>, _, _)| {
        Some(match version {
            Version::V2 => set("io.max", format!("{disk} {key}={}", rate?)),
            Version::V1 => set(v1_file, format!("{disk} {}", rate?)),
        })
    };
    // A disk may have gone since it was listed.
    directions.into_iter().filter_map(setting).map(|s| s.unless(Errno::NODEV)).collect()
}

/// Every whole disk that holds something, as `MAJOR:MINOR`.
fn disks() -> Vec<String> {
    let number = |disk: fs::DirEntry| {
        let read = |file| Some(fs::read_to_string(disk.path().join(file)).ok()?.trim().to_owned());
        read("dev").filter(|_| read("size").is_some_and(|size| size != "0"))
    };
    fs::read_dir("/sys/block").into_iter().flatten().flatten().filter_map(number).collect()
}
