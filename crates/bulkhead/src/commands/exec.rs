//! `bulkhead exec`.

use std::ffi::{OsStr, OsString};
use std::io::{IsTerminal, stdin};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use bulkhead_plan::{Report, Tier};
use bulkhead_runtime::Command;
use clap::Args;

use super::{Action, run};
use crate::error::Error;
use crate::kept;
use crate::out_file::OutFile;
use crate::output::{self, shown};
use crate::summary::summarise;

/// Run a command in a long-lived sandbox
#[derive(Args)]
pub struct Exec {
    /// The sandbox
    name: String,
    /// Kill the command, and all that it has started, after this long [default: the sandbox's]
    #[arg(long, value_name = "TIME", allow_negative_numbers = true)]
    timeout: Option<String>,
    /// Set a variable, or pass on the caller's value
    #[arg(long, short, value_name = "NAME[=VALUE]")]
    env: Vec<OsString>,
    /// Start in this folder inside
    #[arg(long, short, value_name = "DIR", alias = "cwd")]
    workdir: Option<PathBuf>,
    /// Start it in the background, and print its number; `logs` has its output
    #[arg(long, short, alias = "background", conflicts_with = "report")]
    detach: bool,
    /// Write what happened to this file, as JSON
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Input is always passed on, and a terminal always becomes one. Docker's users type these.
    #[arg(long, short, hide = true)]
    interactive: bool,
    #[arg(long, short, hide = true)]
    tty: bool,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Action for Exec {
    fn run(self) -> Result<ExitCode, Error> {
        let file = self
            .report
            .as_deref()
            .map(|path| OutFile::prepare("write the report", path))
            .transpose()?;
        let name = self.name.clone();
        let report = match self.execute() {
            Ok(None) => return Ok(ExitCode::SUCCESS),
            Ok(Some(report)) => {
                tell(&report);
                report
            }
            Err(error) => run::failure(Some(&name), Tier::default(), &error),
        };
        run::finish(file, &report)
    }
}

impl Exec {
    /// There is no report of a command that goes on in the background.
    fn execute(self) -> Result<Option<Report>, Error> {
        if self.tty && !stdin().is_terminal() {
            return Err(Error::new("--tty needs a terminal as input; leave it out"));
        }
        let (kept, mut command) = (kept::named(&self.name)?, Command::new(self.command));
        for entry in &self.env {
            let mut parts = entry.as_bytes().splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
            let name = parts.next().and_then(OsStr::to_str).filter(|name| !name.is_empty());
            let name = name.ok_or_else(|| Error::new("--env: write NAME or NAME=VALUE"))?;
            if let Some(value) =
                parts.next().map(OsStr::to_owned).or_else(|| std::env::var_os(name))
            {
                command = command.env(name, value);
            }
        }
        if let Some(text) = &self.timeout {
            let timeout = bulkhead_policy::duration(text)
                .map_err(|why| Error::new(format!("--timeout: {}", shown(why))))?;
            command = command.timeout(timeout.unwrap_or(Duration::MAX));
        }
        if let Some(folder) = self.workdir {
            command = command.folder(folder);
        }
        if !self.detach {
            return Ok(Some(kept.run(command.stand_in())?));
        }
        match kept.spawn(&command)? {
            Ok(number) => output::print(number).map(|()| None),
            Err(report) => Ok(Some(*report)),
        }
    }
}

/// Says what a report has to say, and returns its status.
pub fn tell(report: &Report) -> ExitCode {
    report.notes.iter().cloned().chain(summarise(report)).for_each(output::say);
    report.exit.code.into()
}
