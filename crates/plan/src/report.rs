//! What happened in a run, as `--report` writes it.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::Tier;

/// The outcome of one run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// The version of this format. Fields may be added without a change to it.
    pub version: u32,
    /// The sandbox's name.
    pub name: String,
    /// The tier that it ran on.
    pub tier: Tier,
    /// How it ended.
    pub exit: Exit,
    /// Which protections were in force.
    pub layers: BTreeMap<Layer, LayerState>,
    /// What it used.
    pub usage: Usage,
    /// What it was refused on the network.
    pub denied: Vec<Denied>,
    /// Files that it changed and that the host may later run.
    pub review: Vec<PathBuf>,
    /// What Bulkhead had to say about the run, one line each.
    pub notes: Vec<String>,
    /// Where the chosen tier is weaker than its name suggests, as with a GPU, one line each.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub caveats: Vec<String>,
}

impl Report {
    /// A report with no layers, usage or notes yet.
    pub fn new(name: impl Into<String>, tier: Tier, exit: Exit) -> Self {
        Self {
            version: 1,
            name: name.into(),
            tier,
            exit,
            layers: BTreeMap::new(),
            usage: Usage::default(),
            denied: Vec::new(),
            review: Vec::new(),
            notes: Vec::new(),
            caveats: Vec::new(),
        }
    }
}

/// How a run ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Exit {
    /// The status that `bulkhead run` exits with.
    pub code: u8,
    /// Why.
    pub reason: Reason,
}

impl Exit {
    /// The wall time ran out.
    pub const TIMEOUT: Self = Self { code: 124, reason: Reason::Timeout };
    /// Bulkhead itself failed.
    pub const SETUP_FAILED: Self = Self { code: 125, reason: Reason::SetupFailed };
    /// The command exists but could not be executed.
    pub const CANNOT_EXECUTE: Self = Self { code: 126, reason: Reason::SetupFailed };
    /// The command does not exist inside.
    pub const NOT_FOUND: Self = Self { code: 127, reason: Reason::SetupFailed };

    /// The command exited by itself.
    pub fn exited(code: u8) -> Self {
        Self { code, reason: Reason::Exited }
    }

    /// The end for a limit or a trap, with the status of the nearest signal.
    pub fn because(reason: Reason) -> Self {
        let code = match reason {
            Reason::Exited => 0,
            Reason::Timeout => 124,
            Reason::SetupFailed => 125,
            Reason::Interrupted => 130,
            Reason::Trap => 134,
            Reason::Signal | Reason::OutOfMemory | Reason::OutOfDisk | Reason::TableLimit => 137,
            Reason::StackOverflow => 139,
            Reason::OutOfFuel => 152,
            Reason::OutputLimit => 153,
        };
        Self { code, reason }
    }

    /// A signal ended the command.
    pub fn signal(number: u8) -> Self {
        Self { code: number.saturating_add(128), reason: Reason::Signal }
    }
}

/// Why a run ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reason {
    /// The command exited by itself.
    Exited,
    /// A signal ended it.
    Signal,
    /// The wall time ran out.
    Timeout,
    /// The memory limit ended it.
    OutOfMemory,
    /// It never started.
    SetupFailed,
    /// The disk limit ended it.
    OutOfDisk,
    /// It used all its fuel.
    OutOfFuel,
    /// Its calls nested too deeply.
    StackOverflow,
    /// A WebAssembly table outgrew its limit.
    TableLimit,
    /// It wrote more than its output limit.
    OutputLimit,
    /// WebAssembly trapped, for another cause than a limit.
    Trap,
    /// It was interrupted on request.
    Interrupted,
}

/// One protection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Layer {
    /// User, PID, mount, network, UTS, IPC and cgroup namespaces.
    Namespaces,
    /// The system call allowlist.
    Seccomp,
    /// Empty capability sets.
    Capabilities,
    /// No privilege gained through `exec`.
    NoNewPrivs,
    /// A second wall behind the mounts.
    Landlock,
    /// An AppArmor profile.
    Apparmor,
    /// Memory, CPU, process and I/O limits.
    Cgroups,
}

impl Layer {
    /// Every layer.
    pub const ALL: &[Self] = &[
        Self::Namespaces,
        Self::Seccomp,
        Self::Capabilities,
        Self::NoNewPrivs,
        Self::Landlock,
        Self::Apparmor,
        Self::Cgroups,
    ];

    /// The name in reports and in a policy's `require`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Namespaces => "namespaces",
            Self::Seccomp => "seccomp",
            Self::Capabilities => "capabilities",
            Self::NoNewPrivs => "no_new_privs",
            Self::Landlock => "landlock",
            Self::Apparmor => "apparmor",
            Self::Cgroups => "cgroups",
        }
    }
}

/// Whether a protection was in force.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum LayerState {
    /// It was.
    Enforced,
    /// Part of it was; the report's notes say which part was not.
    Partial,
    /// It was not.
    Unavailable,
}

/// What a sandbox used, over all its processes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Usage {
    /// Wall time.
    pub wall_ms: u64,
    /// User and system time.
    pub cpu_ms: u64,
    /// Time spent waiting for the CPU quota.
    pub throttled_ms: u64,
    /// The cgroup's peak, or the largest process's where there is no cgroup.
    pub peak_memory_bytes: u64,
    /// Fuel, on the `wasm` tier: about one for each instruction.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fuel: Option<u64>,
}

/// One kind of refused network access, and how often it happened.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Denied {
    /// What was asked for, such as `example.com:443`. Safe to print.
    pub target: String,
    /// Why it was refused, in a few words.
    pub reason: String,
    /// The flag that would allow it, where one would.
    pub flag: Option<String>,
    /// How many times.
    pub count: u64,
}

impl Denied {
    /// A first refusal.
    pub fn new(target: String, reason: String, flag: Option<String>) -> Self {
        Self { target, reason, flag, count: 1 }
    }
}
