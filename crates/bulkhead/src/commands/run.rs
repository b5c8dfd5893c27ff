//! `bulkhead run`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use bulkhead_plan::report::{Exit, Report};
use bulkhead_plan::{Plan, Tier};
use bulkhead_runtime::{Command, Sandbox};
use clap::Args;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::Action;
use crate::error::Error;
use crate::flags::PlanFlags;
use crate::report::{ReportFile, summarise};
use crate::{load, output};

/// Run a command in a sandbox
#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    flags: PlanFlags,
    /// Write what happened to this file, as JSON
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Action for Run {
    fn run(self) -> Result<ExitCode, Error> {
        let file = self.report.as_deref().map(ReportFile::prepare).transpose()?;
        let report = match load::plan(&self.flags) {
            Ok(plan) => supervise(&plan, self.command)
                .unwrap_or_else(|error| failure(plan.name.as_deref(), plan.tier, &error)),
            Err(error) => failure(None, Tier::default(), &error),
        };
        file.map(|file| file.write(&report)).transpose()?;
        Ok(report.exit.code.into())
    }
}

fn supervise(plan: &Plan, argv: Vec<OsString>) -> Result<Report, Error> {
    let mut sandbox = Sandbox::start(plan)?;
    // The gateway needs descriptors for each connection. The sandbox keeps the caller's limit.
    let most = getrlimit(Resource::Nofile).maximum;
    _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });

    let told = sandbox.notes().len();
    sandbox.notes().iter().for_each(output::say);
    sandbox.run(Command::new(argv).stand_in().last())?;
    let report = sandbox.finish_before_exit()?;
    report.notes[told..].iter().cloned().chain(summarise(&report)).for_each(output::say);
    Ok(report)
}

fn failure(name: Option<&str>, tier: Tier, error: &Error) -> Report {
    output::say(error);
    let mut report = Report::new(name.unwrap_or_default(), tier, Exit::SETUP_FAILED);
    report.notes.push(error.to_string());
    report
}
