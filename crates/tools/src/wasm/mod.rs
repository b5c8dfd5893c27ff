//! The `wasm` tier: the engine, as a worker in the native jail.

mod cache;
mod download;
pub mod guests;
mod setup;

use std::ffi::OsString;
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;
use std::time::Duration;

use bulkhead_plan::code::Verdict;
use bulkhead_plan::limits::Controller;
use bulkhead_plan::report::{Reason, Report};
use bulkhead_plan::{Access, Mount, Plan, Tier, WorkspaceMode};
use bulkhead_runtime::{Command, Home, Options, Sandbox, own};
use bulkhead_wasm::{Limits, Settings};
use rustix::fs::{Mode, OFlags, openat};
use serde::{Deserialize, Serialize};

pub use self::setup::{Packages, add_packages, download_packages, set_up};
use crate::error::{Error, Result, refused, shown};
use crate::notes;
use crate::wire::{self, Reply};
use crate::worker::{self, Enclosure, Work};

/// What the engine may use besides the guest's memories and stack.
const ENGINE_MEMORY: u64 = 64 << 20;
/// The jail ends a worker that has not ended its guest by this long after the wall time.
const BACKSTOP: Duration = Duration::from_secs(1);

/// The limits that only the `wasm` tier has, besides fuel.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct EngineLimits {
    /// Bytes of call stack.
    pub stack: u64,
    /// Elements in all tables.
    pub table: Option<u64>,
}

impl Default for EngineLimits {
    fn default() -> Self {
        Self { stack: Settings::default().stack as u64, table: Limits::default().table }
    }
}

impl EngineLimits {
    /// These, with the plan's memory and wall time.
    pub(crate) fn with(&self, plan: &Plan) -> Limits {
        let mut limits = Limits::default();
        (limits.memory, limits.timeout, limits.table) =
            (plan.limits.memory, plan.limits.timeout, self.table);
        limits
    }
}

/// A module or a component to run as a command, with this process's standard streams.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Launch {
    /// Its file, and then its arguments.
    pub argv: Vec<OsString>,
    /// Fuel.
    pub fuel: Option<u64>,
    /// Bytes of standard output and error.
    pub max_output: Option<u64>,
    /// Its stack and tables.
    pub engine: EngineLimits,
}

impl Launch {
    /// With the default limits.
    pub fn new(argv: Vec<OsString>) -> Self {
        Self {
            argv,
            fuel: None,
            max_output: Limits::default().output,
            engine: EngineLimits::default(),
        }
    }

    /// Compiles it, unless that is cached, and runs it with the grants of `plan`. This process
    /// stands in for it and is then to exit, as for `bulkhead run`.
    pub fn run(&self, plan: &Plan, options: &Options) -> Result<Report> {
        let Some(module) = self.argv.first().map(Path::new) else { return refused("no module") };
        if let Some(word) = self.argv.iter().find(|word| word.to_str().is_none()) {
            return refused(format!(
                "WASI takes only UTF-8, which `{}` is not",
                shown(&word.to_string_lossy())
            ));
        }
        let entry = cache::Entry::of(module, &home(options)?)?;
        if entry.is_stored() {
            match self.run_compiled(&entry.path, plan, options)? {
                Attempt::Ran(report) => return Ok(*report),
                // The folder may be shared with a machine that has another CPU.
                Attempt::Refused { stale: true, .. } => {}
                Attempt::Refused { why, .. } => return entry.refuse(&why),
            }
        }
        entry.compile(plan, options)?;
        match self.run_compiled(&entry.path, plan, options)? {
            Attempt::Ran(report) => Ok(*report),
            Attempt::Refused { why, .. } => entry.refuse(&why),
        }
    }

    fn run_compiled(&self, compiled: &Path, plan: &Plan, options: &Options) -> Result<Attempt> {
        let mut limits = self.engine.with(plan);
        (limits.fuel, limits.output) = (self.fuel, self.max_output);
        let mut jail = plan.clone();
        own::show_binary(&mut jail, &options.launcher)?;
        jail.own.push(Mount::new(compiled, worker::COMPILED, Access::ReadOnly));
        let mut enclosure = enclose(&mut jail, &self.engine)?;
        enclosure.limits = limits.clone();
        jail.limits.timeout = limits.timeout.map(|time| time.saturating_add(BACKSTOP));

        let mut sandbox = Sandbox::start_with(&jail, options)?;
        // The module has the standard streams, so the worker leaves its verdict in a file.
        let folder = sandbox.open_folder(Path::new(worker::VERDICT_FOLDER))?;
        let argv = worker::command(&Work::Program(enclosure)).into_iter().chain(self.argv.clone());
        let told = sandbox.notes().len();
        let exit = sandbox.run(Command::new(argv).stand_in().last())?;
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = openat(folder, worker::VERDICT, flags, Mode::empty()).map(File::from);
        let reply =
            file.ok().and_then(|it| wire::receive(&mut BufReader::new(it.take(1 << 16))).ok());
        let mut verdict = match reply {
            Some(Reply::Done(outcome)) => outcome.verdict,
            Some(Reply::Failed(why)) => {
                sandbox.finish()?;
                return Ok(Attempt::Refused { why, stale: exit.code == worker::STALE });
            }
            _ => Verdict::fatal(exit),
        };
        notes::explain(&mut verdict, &limits, true);
        conclude(sandbox, told, &mut verdict, true).map(|report| Attempt::Ran(report.into()))
    }
}

enum Attempt {
    Ran(Box<Report>),
    Refused { why: String, stale: bool },
}

pub(crate) fn home(options: &Options) -> Result<Home> {
    let nowhere = "there is no folder for compiled code; set BULKHEAD_HOME";
    options.home.clone().or_else(Home::find).ok_or_else(|| Error::Refused(nowhere.into()))
}

/// Turns a plan into that of the jail around the engine, and says what the guest gets in it.
pub(crate) fn enclose(plan: &mut Plan, engine: &EngineLimits) -> Result<Enclosure> {
    if plan.image.is_some() {
        return refused("the wasm tier uses no image; leave out --image, or choose another tier");
    }
    if !(64 << 10..=1 << 30).contains(&engine.stack) {
        return refused("--stack takes 64K to 1G");
    }
    let workspace = plan.workspace.as_ref().map(|it| match it.mode {
        WorkspaceMode::ReadOnly => Access::ReadOnly,
        _ => Access::ReadWrite,
    });
    let mounts = plan.mounts.iter().map(|it| (it.target.clone(), it.access));
    let volumes = plan.volumes.iter().map(|it| (it.target.clone(), it.access));
    let secrets = plan.network.secrets.iter().map(|secret| &secret.name);
    let enclosure = Enclosure {
        workspace: plan
            .workspace
            .as_ref()
            .map(|it| it.path.canonicalize().unwrap_or(it.path.clone()))
            .zip(workspace),
        mounts: mounts.chain(volumes).collect(),
        variables: plan.env.keys().chain(secrets).cloned().collect(),
        stack: engine.stack as usize,
        limits: engine.with(plan),
    };
    (plan.tier, plan.toolchains) = (Tier::Wasm, false);
    plan.tools.clear();
    // The engine holds the guest to the limit, with or without a cgroup.
    let limits = &mut plan.limits;
    limits.tmpfs = Some(limits.tmpfs_bytes());
    limits.memory = limits.memory.map(|bytes| bytes.saturating_add(ENGINE_MEMORY + engine.stack));
    limits.required.remove(&Controller::Memory);
    Ok(enclosure)
}

/// Ends a worker's sandbox with the verdict in its report and its audit log. The verdict gets the
/// sandbox's notes, after the first `told`.
pub(crate) fn conclude(
    mut sandbox: Sandbox,
    told: usize,
    verdict: &mut Verdict,
    exiting: bool,
) -> Result<Report> {
    // The sandbox's words for these limits have its own figures, and are about the worker.
    let explained = matches!(verdict.exit.reason, Reason::Timeout | Reason::OutOfMemory);
    let report = sandbox.report_mut();
    (report.exit, report.usage.fuel) = (verdict.exit, verdict.fuel);
    if explained {
        report.notes.truncate(told);
    }
    report.notes.append(&mut verdict.notes);
    let report = if exiting { sandbox.finish_before_exit() } else { sandbox.finish() }?;
    verdict.notes = report.notes[told..].into();
    Ok(report)
}
