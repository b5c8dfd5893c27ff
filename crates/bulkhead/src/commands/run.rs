//! `bulkhead run`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use bulkhead_plan::network::Unlisted;
use bulkhead_plan::report::{Exit, Report};
use bulkhead_plan::{Plan, Tier};
use bulkhead_runtime::{Command, Sandbox};
use clap::Args;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::Action;
use crate::error::Error;
use crate::flags::PlanFlags;
use crate::out_file::OutFile;
use crate::summary::summarise;
use crate::{load, output};

/// Run a command in a sandbox
#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    flags: PlanFlags,
    /// Write what happened to this file, as JSON
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Hold a connection to an unlisted host, and ask on the terminal
    #[arg(long)]
    ask: bool,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Action for Run {
    fn run(self) -> Result<ExitCode, Error> {
        let file = self
            .report
            .as_deref()
            .map(|path| OutFile::prepare("write the report", path))
            .transpose()?;
        let report = match load::plan(&self.flags) {
            Ok(mut plan) => {
                if self.ask {
                    plan.network.unlisted = Unlisted::Ask;
                }
                match supervise(&plan, self.command) {
                    Ok((report, _)) => report,
                    Err(error) => failure(plan.name.as_deref(), plan.tier, &error),
                }
            }
            Err(error) => failure(None, Tier::default(), &error),
        };
        if let Some(file) = file {
            file.write(&(output::json_text(&serde_json::to_value(&report)?) + "\n"))?;
        }
        Ok(report.exit.code.into())
    }
}

/// Runs a command in a sandbox of its own. Returns the report, and the path of the audit log.
pub fn supervise(plan: &Plan, argv: Vec<OsString>) -> Result<(Report, Option<PathBuf>), Error> {
    let mut sandbox = Sandbox::start(plan)?;
    // The gateway needs descriptors for each connection. The sandbox keeps the caller's limit.
    let most = getrlimit(Resource::Nofile).maximum;
    _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });

    let log = sandbox.audit_log().map(PathBuf::from);
    let told = sandbox.notes().len();
    sandbox.notes().iter().for_each(output::say);
    sandbox.run(Command::new(argv).stand_in().last())?;
    let report = sandbox.finish_before_exit()?;
    report.notes[told..].iter().cloned().chain(summarise(&report)).for_each(output::say);
    Ok((report, log))
}

fn failure(name: Option<&str>, tier: Tier, error: &Error) -> Report {
    output::say(error);
    let mut report = Report::new(name.unwrap_or_default(), tier, Exit::SETUP_FAILED);
    report.notes.push(error.to_string());
    report
}
