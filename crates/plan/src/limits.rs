//! Resource limits, and each profile's defaults.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Profile;

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

/// What a sandbox may use, over all its processes. `None` is no limit.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Limits {
    /// Bytes of memory, above which a process is killed. There is no swap.
    pub memory: Option<u64>,
    /// Bytes of memory above which the sandbox is reclaimed from first. `None` follows `memory`.
    pub memory_soft: Option<u64>,
    /// CPU quota, in thousandths of a core.
    pub millicpus: Option<u32>,
    /// Share of a busy CPU, from 1 to 10,000. Other processes have 100.
    pub cpu_weight: u32,
    /// Processes and threads.
    pub pids: Option<u32>,
    /// Bytes a second read from each disk.
    pub io_read: Option<u64>,
    /// Bytes a second written to each disk.
    pub io_write: Option<u64>,
    /// Wall time.
    pub timeout: Option<Duration>,
    /// Bytes in the home, `/tmp`, `/var/tmp`, `/run` and `/dev/shm` together. `None` derives it
    /// from `memory`: see [`Limits::tmpfs_bytes`].
    pub tmpfs: Option<u64>,
    /// Whether the sandbox can read its cgroup, so that runtimes size their heaps and pools.
    pub reveal: bool,
    /// The controllers behind limits that the user set. A host without one refuses the plan,
    /// where a profile's default only gets a warning.
    pub required: BTreeSet<Controller>,
    /// Bytes in Bulkhead's store: what it has written since its last snapshot, and its volumes.
    pub disk: Option<u64>,
    /// The time after its creation at which a long-lived sandbox ends.
    pub lifetime: Option<Duration>,
    /// How long a long-lived sandbox may be idle before it is paused.
    pub idle: Option<Duration>,
}

/// A cgroup controller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Controller {
    /// `memory` and `memory_soft`.
    Memory,
    /// `millicpus` and `cpu_weight`.
    Cpu,
    /// `pids`.
    Pids,
    /// `io_read` and `io_write`.
    Io,
}

impl Limits {
    /// A profile's defaults.
    pub fn of(profile: Profile) -> Self {
        let (memory, millicpus, cpu_weight, pids) = match profile {
            Profile::Agent => (384 * MIB, Some(150), 50, 256),
            Profile::Dev => (8 * GIB, None, 100, 4096),
            Profile::Browser => (2 * GIB, Some(2000), 100, 1024),
        };
        Self {
            memory: Some(memory),
            memory_soft: None,
            millicpus,
            cpu_weight,
            pids: Some(pids),
            io_read: None,
            io_write: None,
            timeout: None,
            tmpfs: None,
            reveal: profile == Profile::Dev,
            required: BTreeSet::new(),
            disk: Some(if profile == Profile::Dev { 32 * GIB } else { 8 * GIB }),
            lifetime: None,
            idle: Some(Duration::from_secs(15 * 60)),
        }
    }

    /// The size of the scratch filesystem. Its files count as memory, so by default it fills up
    /// (a plain "no space" error) before the sandbox is killed for memory.
    pub fn tmpfs_bytes(&self) -> u64 {
        self.tmpfs.unwrap_or_else(|| self.memory.map_or(8 * GIB, |memory| memory / 3 * 2))
    }
}
