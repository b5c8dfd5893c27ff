//! `bulkhead run`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use bulkhead_plan::network::Unlisted;
use bulkhead_plan::report::{Exit, Report};
use bulkhead_plan::{Plan, Tier};
use bulkhead_runtime::image::Image;
use bulkhead_runtime::{Command, Sandbox};
use bulkhead_sys::deferred::gate;
use bulkhead_tools::code::nested;
use bulkhead_tools::wasm::Launch;
use clap::Args;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::{Action, agent, image};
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
    /// Run this in place of the image's entry point; '' runs the command alone
    #[arg(long, value_name = "PROGRAM")]
    entrypoint: Option<OsString>,
    /// The command and its arguments [default: the image's]
    #[arg(trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Action for Run {
    fn run(self) -> Result<ExitCode, Error> {
        let file = self
            .report
            .as_deref()
            .map(|path| OutFile::prepare("write the report", path))
            .transpose()?;
        if nested::is_granted() {
            let host_only = self.ask || self.entrypoint.is_some();
            return gate(|| finish(file, &agent::run(self.flags, self.command, host_only)));
        }
        let report = match load::plan(&self.flags) {
            Ok(mut plan) => {
                if self.ask {
                    plan.network.unlisted = Unlisted::Ask;
                }
                match supervise(&mut plan, self.entrypoint, self.command) {
                    Ok((report, _)) => report,
                    Err(error) => failure(plan.name.as_deref(), plan.tier, &error),
                }
            }
            Err(error) => failure(None, Tier::default(), &error),
        };
        finish(file, &report)
    }
}

/// Writes the report if it was asked for, and returns its status.
pub fn finish(file: Option<OutFile>, report: &Report) -> Result<ExitCode, Error> {
    if let Some(file) = file {
        file.write(output::json_text(&serde_json::to_value(report)?) + "\n")?;
    }
    Ok(report.exit.code.into())
}

/// Runs a command in a sandbox of its own. Returns the report, and the path of the audit log.
pub fn supervise(
    plan: &mut Plan,
    entrypoint: Option<OsString>,
    command: Vec<OsString>,
) -> Result<(Report, Option<PathBuf>), Error> {
    if plan.tier == Tier::Wasm {
        let launch = Launch::new(entrypoint.into_iter().chain(command).collect());
        return Ok((super::wasm::supervise(plan, &launch)?, None));
    }
    let image = image::settle(plan)?;
    let argv = words(image.as_ref(), entrypoint, command);
    if argv.is_empty() {
        return Err(Error::new("a command is needed: bulkhead run [FLAGS] -- COMMAND"));
    }
    let mut sandbox = Sandbox::start(plan)?;
    raise_descriptor_limit();

    let log = sandbox.audit_log().map(PathBuf::from);
    let told = sandbox.notes().len();
    sandbox.notes().iter().for_each(output::say);
    sandbox.run(Command::new(argv).stand_in().last())?;
    let report = sandbox.finish_before_exit()?;
    report.notes[told..].iter().cloned().chain(summarise(&report)).for_each(output::say);
    Ok((report, log))
}

/// Docker's rule: a command replaces the image's, and either follows the entry point. Another
/// entry point drops the image's command too.
fn words(
    image: Option<&Image>,
    entrypoint: Option<OsString>,
    command: Vec<OsString>,
) -> Vec<OsString> {
    let Some(settings) = image.map(Image::settings).filter(|_| entrypoint.is_none()) else {
        return entrypoint.into_iter().filter(|it| !it.is_empty()).chain(command).collect();
    };
    let default = settings.cmd.iter().filter(|_| command.is_empty());
    let own = settings.entrypoint.iter().skip_while(|word| word.is_empty()).chain(default);
    own.map(OsString::from).chain(command.iter().cloned()).collect()
}

/// The gateway needs descriptors for each connection. A sandbox that has started keeps the
/// caller's limit.
pub fn raise_descriptor_limit() {
    let most = getrlimit(Resource::Nofile).maximum;
    _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
}

/// Says why Bulkhead itself failed, and makes a report of that.
pub fn failure(name: Option<&str>, tier: Tier, error: &Error) -> Report {
    output::say(error);
    let mut report = Report::new(name.unwrap_or_default(), tier, Exit::SETUP_FAILED);
    report.notes.push(error.to_string());
    report
}
