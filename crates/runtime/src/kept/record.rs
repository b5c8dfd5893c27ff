//! What is written down about a long-lived sandbox.

use std::collections::BTreeMap;
use std::env;
use std::path::PathBuf;
use std::time::SystemTime;

use bulkhead_jail::Remains;
use bulkhead_plan::{Plan, WorkspaceMode};
use serde::{Deserialize, Serialize};

use crate::error::{Result, Step};
use crate::{files, paths};

/// The caller's variables that decide what a sandbox sees. None is a secret.
const SHAPING: [&str; 10] = [
    "PATH",
    "HOME",
    "CARGO_HOME",
    "RUSTUP_HOME",
    "XDG_CONFIG_HOME",
    "GIT_CONFIG_GLOBAL",
    "GIT_AUTHOR_NAME",
    "GIT_AUTHOR_EMAIL",
    "GIT_COMMITTER_NAME",
    "GIT_COMMITTER_EMAIL",
];

/// All that is needed to start a sandbox again. It is written once.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub plan: Plan,
    pub created: SystemTime,
    /// Where it was made from, which is where its commands start if that is in the workspace.
    pub folder: PathBuf,
    /// Its maker's values, which hold whoever starts it later. `None` was not set.
    pub variables: BTreeMap<String, Option<String>>,
    /// Whether `run` made it, only to keep a review.
    pub from_run: bool,
}

impl Record {
    pub fn new(plan: &Plan) -> Result<Self> {
        let mut plan = plan.clone();
        // A link on the way could later be turned to another folder.
        if let Some(workspace) = &mut plan.workspace {
            workspace.path =
                paths::follow(&workspace.path).step_on("use the workspace", &workspace.path)?.real;
        }
        let names = SHAPING.into_iter().chain(files::toolchain_variables());
        let variables = names.map(|name| (name.into(), env::var(name).ok())).collect();
        let folder =
            env::current_dir().ok().filter(|it| it.to_str().is_some()).unwrap_or("/".into());
        Ok(Self { plan, created: SystemTime::now(), folder, variables, from_run: false })
    }

    pub fn expires(&self) -> Option<SystemTime> {
        self.created.checked_add(self.plan.limits.lifetime?)
    }

    pub fn has_expired(&self) -> bool {
        self.expires().is_some_and(|end| end <= SystemTime::now())
    }

    /// The workspace, if it is under review.
    pub fn reviewed(&self) -> Option<&PathBuf> {
        self.plan
            .workspace
            .as_ref()
            .filter(|it| it.mode == WorkspaceMode::Review)
            .map(|it| &it.path)
    }
}

/// Whether a sandbox runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum State {
    /// It takes commands.
    Running,
    /// It is frozen until it is resumed.
    Paused,
    /// It is frozen because it was idle, until the next command or connection.
    Idle,
    /// A `bulkhead run` has it.
    Foreground,
    /// It has no processes. The next command starts it.
    #[default]
    Stopped,
    /// Its lifetime is over.
    Expired,
}

/// What the process that has a sandbox says of it. It counts only while that process lives.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Running {
    pub pid: u32,
    pub state: State,
    pub remains: Remains,
}
