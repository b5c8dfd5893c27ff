//! Turns a policy file, flags and facts about the caller into a [`Plan`]. Nothing here does I/O
//! or reads the environment.
//!
//! The file and the flags become one list of settings, which are applied in order to a draft.
//! The draft is then checked for contradictions.
//!
//! ```
//! use bulkhead_policy::{Caller, Flags, PolicyFile, resolve};
//!
//! let file = PolicyFile::parse("bulkhead.toml", b"[limits]\nmemory = '1G'\npids = 64")?;
//! let mut flags = Flags::default();
//! flags.push("memory", "2G")?;
//! let plan = resolve(Some(&file), &flags, &Caller::new("/project", &|_| None))?.plan;
//! assert_eq!((plan.limits.memory, plan.limits.pids), (Some(2 << 30), Some(64)));
//! # Ok::<(), bulkhead_policy::Error>(())
//! ```

pub mod ceiling;
mod check;
mod draft;
mod encoding;
mod error;
mod file;
mod flags;
mod hide;
mod keys;
mod logins;
mod network;
mod paths;
mod presets;
mod requests;
mod schema;
mod secrets;
mod units;
mod words;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::PathBuf;

use bulkhead_plan::Plan;
use bulkhead_plan::host::HostRule;

use crate::draft::Draft;
pub use crate::error::Error;
pub use crate::file::PolicyFile;
pub use crate::flags::{Flag, Flags};
pub use crate::presets::Preset;
pub use crate::schema::schema;

/// What a plan may depend on, besides its file and flags.
pub struct Caller<'a> {
    cwd: PathBuf,
    variable: &'a dyn Fn(&str) -> Option<OsString>,
}

impl<'a> Caller<'a> {
    /// `cwd` is absolute and free of symbolic links. `variable` looks up one of the caller's
    /// variables; `~` is its `HOME`.
    pub fn new(cwd: impl Into<PathBuf>, variable: &'a dyn Fn(&str) -> Option<OsString>) -> Self {
        Self { cwd: cwd.into(), variable }
    }
}

/// A plan, and what is needed to show it safely.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Resolved {
    /// The plan.
    pub plan: Plan,
    /// The variables whose values come from the caller, set or not. They may be secrets.
    pub passed: BTreeSet<String>,
    /// The keys, such as `limits.cpus`, that the file or a flag has set.
    pub given: BTreeSet<&'static str>,
}

/// Reads a size as a policy does. `None` is no limit.
pub fn size(text: &str) -> Result<Option<u64>, String> {
    units::tmpfs(text)
}

/// Reads a size that may be as small as one byte. `None` is no limit.
pub fn bytes(text: &str) -> Result<Option<u64>, String> {
    units::any_size(text)
}

/// Reads a duration as a policy does. `None` is no limit.
pub fn duration(text: &str) -> Result<Option<std::time::Duration>, String> {
    units::timeout(text)
}

/// Reads ports as `--publish` does.
pub fn publish(text: &str) -> Result<bulkhead_plan::network::Publish, String> {
    network::publish(text)
}

/// Reads host rules and presets as `--allow` does.
pub fn host_rules(text: &str) -> Result<Vec<HostRule>, String> {
    network::rules(text)
}

/// Makes a plan. A flag replaces the file's value, or adds to its list.
pub fn resolve(
    file: Option<&PolicyFile>,
    flags: &Flags,
    caller: &Caller<'_>,
) -> Result<Resolved, Error> {
    let mut draft = Draft::new(file, caller);
    let settings = || file.iter().flat_map(|file| &file.settings).chain(&flags.settings);
    let given: BTreeSet<_> = settings().map(|setting| setting.key.path).collect();
    let mut implied = Flags::default();
    if flags.no_default_workspace
        && !given.contains("workspace.path")
        && !given.contains("workspace.mode")
    {
        implied.push("workspace-mode", "none")?;
    }
    for setting in settings() {
        draft.apply(setting)?;
    }
    implied.settings.iter().try_for_each(|setting| draft.apply(setting))?;
    draft.finish().map(|resolved| Resolved { given, ..resolved })
}
