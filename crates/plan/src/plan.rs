//! Everything that a sandbox is granted.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::browser::Browser;
use crate::{Accel, Hypervisor, Layer, Limits, Network, Screen};

/// What one sandbox is granted. Paths are absolute; a tier checks them against the host.
///
/// A long-lived sandbox's plan is stored, so a new field needs a default.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Plan {
    /// The name in reports. The runtime makes one up when there is none.
    pub name: Option<String>,
    /// The kind of wall.
    pub tier: Tier,
    /// The weakest tier on which it may run.
    #[serde(default)]
    pub min_tier: Option<Tier>,
    /// How a guest's code is run, if not in its tier's default way.
    #[serde(default)]
    pub accel: Option<Accel>,
    /// What runs the `microvm` tier's machine.
    #[serde(default)]
    pub monitor: Hypervisor,
    /// Where the default limits came from.
    pub profile: Profile,
    /// The project folder, at its host path. Without one, commands start in the empty home.
    pub workspace: Option<Workspace>,
    /// Further host files, folders and Unix sockets.
    pub mounts: Vec<Mount>,
    /// Globs for workspace files whose contents are withheld, with `.gitignore` anchoring: one
    /// with no slash matches at any depth.
    pub hide: Vec<String>,
    /// The policy files behind this plan. They can be neither read nor changed inside.
    pub policy_files: Vec<PathBuf>,
    /// Whether toolchains on the caller's `PATH` are shown, read-only.
    pub toolchains: bool,
    /// Variables on top of the few that every sandbox gets.
    pub env: BTreeMap<String, OsString>,
    /// Resource limits.
    pub limits: Limits,
    /// Network grants.
    pub network: Network,
    /// Whether processes inside may trace each other.
    pub tracing: bool,
    /// Layers that must not degrade.
    pub require: BTreeSet<Layer>,
    /// Stored folders that outlast the sandbox.
    pub volumes: Vec<Volume>,
    /// The container image that takes the place of the host's system folders: a name or an id.
    #[serde(default)]
    pub image: Option<String>,
    /// Where commands start, if not in the image's working directory or else the workspace.
    #[serde(default)]
    pub workdir: Option<PathBuf>,
    /// Folders that are writable and stored, as the home is. In a new long-lived sandbox each
    /// starts as a copy of what its image has there. `/home/user` among them is always the home.
    #[serde(default)]
    pub stored: Vec<PathBuf>,
    /// The size of its desktop's screen, if that was chosen.
    #[serde(default)]
    pub screen: Option<Screen>,
    /// What the sandbox may ask its supervisor for.
    #[serde(default)]
    pub tools: BTreeSet<Tool>,
    /// The tools that a server may use on it, if there is a list. See [`Plan::offers`].
    #[serde(default)]
    pub offered: Option<BTreeSet<Tool>>,
    /// Bulkhead's own files that a worker inside needs, shown read-only. No policy sets them.
    #[serde(default)]
    pub own: Vec<Mount>,
    /// The sandbox that asked for this one.
    #[serde(default)]
    pub parent: Option<Parent>,
    /// Its browser, if it runs one.
    #[serde(default)]
    pub browser: Browser,
    /// The GPUs that it is granted: `all`, or their numbers or CDI names.
    #[serde(default)]
    pub gpu: Vec<String>,
}

impl Plan {
    /// A plan that grants no workspace, variable or host, with the profile's limits.
    pub fn new(profile: Profile) -> Self {
        Self {
            name: None,
            tier: Tier::Native,
            min_tier: None,
            accel: None,
            monitor: Hypervisor::Qemu,
            profile,
            workspace: None,
            mounts: Vec::new(),
            hide: Vec::new(),
            policy_files: Vec::new(),
            toolchains: true,
            env: BTreeMap::new(),
            limits: Limits::of(profile),
            network: Network::default(),
            tracing: false,
            require: BTreeSet::new(),
            volumes: Vec::new(),
            image: None,
            workdir: None,
            stored: Vec::new(),
            screen: None,
            tools: BTreeSet::new(),
            offered: None,
            own: Vec::new(),
            parent: None,
            browser: Browser::default(),
            gpu: Vec::new(),
        }
    }

    /// Whether its access list has `tool`. With no list, that is every tool that works within the
    /// sandbox.
    pub fn offers(&self, tool: Tool) -> bool {
        match &self.offered {
            Some(listed) => listed.contains(&tool),
            None => tool != Tool::Subagents || self.tools.contains(&tool),
        }
    }

    /// Adds `tool` to its access list, and lets the sandbox itself ask for one that works so.
    pub fn grant_tool(&mut self, tool: Tool) {
        self.offered.get_or_insert_default().insert(tool);
        self.tools.extend(matches!(tool, Tool::RunCode | Tool::Subagents).then_some(tool));
    }

    /// Whether the sandbox has a socket to its supervisor.
    pub fn nests(&self) -> bool {
        !self.tools.is_empty()
    }
}

/// The kind of wall around a sandbox.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Tier {
    /// Namespaces, seccomp, Landlock and cgroups on the host's kernel.
    #[default]
    Native,
    /// A gVisor kernel.
    Gvisor,
    /// A virtual machine.
    Microvm,
    /// Landlock and seccomp without namespaces.
    Process,
    /// A WebAssembly engine, inside the native jail.
    Wasm,
}

impl Tier {
    /// The name that `--tier` takes.
    pub fn name(self) -> &'static str {
        match self {
            Self::Native => "native",
            Self::Gvisor => "gvisor",
            Self::Microvm => "microvm",
            Self::Process => "process",
            Self::Wasm => "wasm",
        }
    }
}

/// Something that an agent may be granted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Tool {
    /// Running code. From inside, that is `bulkhead code` in a sibling sandbox.
    RunCode,
    /// Commands, terminals and ports.
    Bash,
    /// Viewing and editing text files.
    TextEditor,
    /// Listing and transferring files.
    Files,
    /// A browser.
    Browser,
    /// A desktop.
    Computer,
    /// Starting sandboxes of its own.
    Subagents,
}

impl Tool {
    /// Every tool.
    pub const ALL: [Self; 7] = [
        Self::RunCode,
        Self::Bash,
        Self::TextEditor,
        Self::Files,
        Self::Browser,
        Self::Computer,
        Self::Subagents,
    ];

    /// The name that `--tool` takes.
    pub const fn name(self) -> &'static str {
        match self {
            Self::RunCode => "run_code",
            Self::Bash => "bash",
            Self::TextEditor => "text_editor",
            Self::Files => "files",
            Self::Browser => "browser",
            Self::Computer => "computer",
            Self::Subagents => "subagents",
        }
    }
}

/// The sandbox that asked for a sibling.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Parent {
    /// Its name.
    pub name: String,
    /// The id of its audit log.
    pub log: String,
}

impl Parent {
    /// The sandbox with this name and log.
    pub fn new(name: String, log: String) -> Self {
        Self { name, log }
    }
}

/// A set of default limits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Profile {
    /// Sized for a process that mostly waits on a model.
    #[default]
    Agent,
    /// Sized for builds and test suites.
    Dev,
    /// Sized for a browser.
    Browser,
}

/// The project folder.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Workspace {
    /// The folder on the host, and inside.
    pub path: PathBuf,
    /// What the sandbox may do to it.
    pub mode: WorkspaceMode,
    /// Whether it may be `/`, the caller's home or a folder above that.
    pub allow_broad: bool,
}

impl Workspace {
    /// A workspace that may not be as broad as the caller's home.
    pub fn new(path: impl Into<PathBuf>, mode: WorkspaceMode) -> Self {
        Self { path: path.into(), mode, allow_broad: false }
    }
}

/// What a sandbox may do to its workspace.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum WorkspaceMode {
    /// Writes land on the host.
    #[default]
    #[serde(rename = "rw")]
    ReadWrite,
    /// Writes are refused.
    #[serde(rename = "ro")]
    ReadOnly,
    /// Writes land in a private layer.
    #[serde(rename = "review")]
    Review,
}

/// A host file, folder or Unix socket that is shown inside.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Mount {
    /// The path on the host.
    pub source: PathBuf,
    /// The path inside.
    pub target: PathBuf,
    /// Whether it can be changed.
    pub access: Access,
}

impl Mount {
    /// Shows `source` at `target`.
    pub fn new(source: impl Into<PathBuf>, target: impl Into<PathBuf>, access: Access) -> Self {
        Self { source: source.into(), target: target.into(), access }
    }
}

/// A named, stored folder that any number of sandboxes can be given.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Volume {
    /// Its name. It is made on first use.
    pub name: String,
    /// The path inside. A relative one starts at the sandbox's home.
    pub target: PathBuf,
    /// Whether it can be changed.
    pub access: Access,
}

impl Volume {
    /// Shows the volume `name` at `target`.
    pub fn new(name: impl Into<String>, target: impl Into<PathBuf>, access: Access) -> Self {
        Self { name: name.into(), target: target.into(), access }
    }
}

/// Checks the name of a sandbox, a snapshot or a volume. The error says what a name may be.
pub fn check_name(name: &str) -> Result<(), &'static str> {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    let fits = name.len() <= 64
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.bytes().all(allowed);
    fits.then_some(()).ok_or(
        "is not a name: write up to 64 letters, digits, `.`, `_` and `-`, starting with a letter \
         or a digit",
    )
}

/// Whether something can be changed from inside.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Access {
    /// It cannot.
    #[serde(rename = "ro")]
    ReadOnly,
    /// It can.
    #[serde(rename = "rw")]
    ReadWrite,
}
