//! `bulkhead check`.

use std::env;
use std::path::PathBuf;
use std::process::ExitCode;

use bulkhead_check::{Report, Request, SYSTEM_PATH, Status, Waiver};
use bulkhead_plan::report::Exit;
use clap::{Args, ValueEnum};

use super::Action;
use crate::error::Error;
use crate::output;

/// Report what container configurations leave exposed
#[derive(Args)]
pub struct Check {
    #[command(flatten)]
    input: Input,
    /// Compare this machine's runc, crun, containerd and Podman with the known escapes
    #[arg(long)]
    host: bool,
    #[command(flatten)]
    shown: Shown,
}

// What `check` and `harden` read.
#[derive(Args)]
pub struct Input {
    /// Files, folders, or - for standard input
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Merge these Compose files in order, as `docker compose -f` does
    #[arg(short, long = "file", value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Take Compose's variables from here, in place of .env
    #[arg(long = "env-file", value_name = "FILE")]
    env_files: Vec<PathBuf>,
}

// How `check` and `probe` report.
#[derive(Args)]
pub struct Shown {
    /// Print JSON
    #[arg(long, conflicts_with = "sarif")]
    json: bool,
    /// Print SARIF, for code scanning
    #[arg(long)]
    sarif: bool,
    /// Give the reason for every finding, also those that pass or are unknown
    #[arg(long)]
    all: bool,
    /// Accept a rule's findings everywhere
    #[arg(long, value_name = "RULE=REASON")]
    waive: Vec<Waiver>,
    /// The least that makes the status 1
    #[arg(long, value_name = "STATUS", default_value = "fail", ignore_case = true)]
    fail_on: Threshold,
}

#[derive(Clone, Copy, ValueEnum)]
enum Threshold {
    Fail,
    Warn,
    Unknown,
}

impl Action for Check {
    fn run(self) -> Result<ExitCode, Error> {
        let only_host = self.host && self.input.is_empty();
        let mut report = if only_host {
            Report::default()
        } else {
            bulkhead_check::check(&self.input.request()?)
        };
        if self.host {
            report.findings.extend(host().findings);
        }
        self.shown.print(report)
    }
}

/// The findings on this machine's container runtimes.
pub fn host() -> Report {
    let mut path = env::var_os("PATH").unwrap_or_default();
    path.push(format!(":{SYSTEM_PATH}"));
    bulkhead_check::check_host(&path)
}

impl Input {
    fn is_empty(&self) -> bool {
        self.paths.is_empty() && self.files.is_empty()
    }

    pub fn request(self) -> Result<Request, Error> {
        if self.is_empty() {
            return Err(Error::new(
                "name a file or a folder, such as `.`, or `-` for standard input",
            ));
        }
        let variables = env::vars_os().filter_map(|(name, value)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        });
        Ok(Request {
            paths: self.paths,
            merged: self.files,
            env_files: self.env_files,
            variables: variables.collect(),
        })
    }
}

impl Shown {
    /// Prints the report, and gives the status that it calls for.
    pub fn print(&self, mut report: Report) -> Result<ExitCode, Error> {
        self.waive.iter().for_each(|waiver| report.waive(waiver));
        if self.json {
            output::print(report.to_json())?;
        } else if self.sarif {
            output::print(report.to_sarif())?;
        } else if !report.findings.is_empty() || report.errors.is_empty() {
            output::print(report.to_text(self.all))?;
        }
        report.skipped.iter().for_each(|skipped| output::say(format_args!("skipped {skipped}")));
        report.errors.iter().for_each(output::say);
        let threshold = match self.fail_on {
            Threshold::Fail => Status::Fail,
            Threshold::Warn => Status::Warn,
            Threshold::Unknown => Status::Unknown,
        };
        Ok(match report.errors.is_empty() {
            true => u8::from(report.worst() >= threshold).into(),
            false => Exit::SETUP_FAILED.code.into(),
        })
    }
}
