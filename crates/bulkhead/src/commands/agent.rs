//! `bulkhead run` inside a sandbox, where it asks the supervisor for a sub-agent.

use std::ffi::OsString;
use std::fs;

use bulkhead_plan::code::Language;
use bulkhead_plan::{Report, Tier};
use bulkhead_runtime::Command;
use bulkhead_tools::agent::{self, Agent};
use bulkhead_tools::code::Interpreter;

use super::code::{NESTED_KEYS, ask_for};
use super::{exec, run};
use crate::error::Error;
use crate::flags::PlanFlags;
use crate::load;

/// The keys that a sandbox can set for a sub-agent, besides those for its code.
const KEYS: [&str; 9] = [
    "version",
    "name",
    "env.pass",
    "env.set",
    "process.workdir",
    "process.tracing",
    "network.host_ports",
    "secrets.NAME.hosts",
    "tools.allow",
];

/// `host_only` says that a flag was given which only a run on the host has.
pub fn run(flags: PlanFlags, argv: Vec<OsString>, host_only: bool) -> Report {
    let ran = match host_only {
        true => Err(Error::new("--ask and --entrypoint cannot be set from inside a sandbox")),
        false => execute(flags, argv),
    };
    let told = ran.inspect(|report| _ = exec::tell(report));
    told.unwrap_or_else(|error| run::failure(None, Tier::default(), &error))
}

fn execute(mut flags: PlanFlags, argv: Vec<OsString>) -> Result<Report, Error> {
    if argv.is_empty() {
        return Err(Error::new("a command is needed: bulkhead run [FLAGS] -- COMMAND"));
    }
    // The project's policy cannot be read inside, and it is the supervisor's to apply.
    flags.no_policy = true;
    let resolved = load::trusted(&flags)?;
    let (plan, given) = (&resolved.plan, &resolved.given);
    if let Some(key) = given.iter().find(|key| !NESTED_KEYS.contains(key) && !KEYS.contains(key)) {
        return Err(Error::new(format!("`{key}` cannot be set from inside a sandbox")));
    }
    let mut command = Command::new(argv).stand_in();
    if let Some(timeout) = plan.limits.timeout {
        command = command.timeout(timeout);
    }
    if let Some(folder) = &plan.workdir {
        command = command.folder(folder);
    }
    let (mut wanted, here) = (Agent::default(), load::cwd()?);
    (wanted.label, wanted.tools) = (plan.name.clone(), plan.offered.clone().unwrap_or_default());
    (wanted.host_ports, wanted.tracing) = (plan.network.host_ports.clone(), plan.tracing);
    (wanted.here, wanted.default_workspace) = (Some(here), !given.contains("workspace.mode"));
    let folder =
        plan.workspace.as_ref().map(|it| fs::canonicalize(&it.path).unwrap_or(it.path.clone()));
    let named = given.contains("workspace.path") || !wanted.default_workspace;

    let mut ask = ask_for(resolved, Interpreter::new(Language::Bash));
    (ask.workspace_path, ask.agent) = (folder.filter(|_| named), Some(wanted));
    Ok(agent::run(&ask, &command)?)
}
