//! `bulkhead diff`.

use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use bulkhead_runtime::kept::{Difference, Pending};
use bulkhead_runtime::store::review::{Change, Style};
use clap::Args;
use serde_json::json;

use super::Action;
use crate::error::Error;
use crate::kept;
use crate::output::{print_json, shown};

/// Show what a sandbox has changed in a workspace under review
#[derive(Args)]
pub struct Diff {
    /// The sandbox
    name: String,
    /// Only these files and folders
    paths: Vec<PathBuf>,
    /// List the paths, each with a letter for its change
    #[arg(long, alias = "stat", conflicts_with_all = ["binary", "json"])]
    name_status: bool,
    /// Write a patch that `git apply` takes, with binary files
    #[arg(long, conflicts_with = "json")]
    binary: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Action for Diff {
    fn run(self) -> Result<ExitCode, Error> {
        let kept = kept::named(&self.name)?;
        let (paths, pending) = (kept::in_workspace(&kept, &self.paths)?, kept.pending()?);
        let named_git = paths.iter().any(|path| path.iter().any(|name| name == ".git"));
        let is_shown = |it: &&Change| {
            let is_left_out =
                pending.is_routine(it) || self.binary && it.is_gits_own() && !it.conflict;
            self.json || named_git || !is_left_out
        };
        let (changes, gits): (Vec<_>, Vec<_>) =
            pending.select(&paths)?.into_iter().partition(is_shown);
        let differences = pending.differences(&changes)?;
        if self.json {
            let changes: Vec<_> = differences.iter().map(Difference::to_json).collect();
            print_json(&json!({"version": 1, "workspace": pending.workspace, "changes": changes}))?;
            return Ok(ExitCode::SUCCESS);
        }
        let mut out = BufWriter::new(io::stdout().lock());
        let mut written = Ok(());
        for one in differences.iter().filter(|it| !it.is_implied) {
            let text = self.text(&pending, one)?;
            written = written.and_then(|()| out.write_all(&text));
        }
        if !gits.is_empty() {
            let (count, name) = (gits.len(), &self.name);
            let line = format!(
                "# and {count} of git's own files, such as commits; `bulkhead diff {name} .git` shows them\n"
            );
            written = written.and_then(|()| out.write_all(line.as_bytes()));
        }
        match written.and_then(|()| out.flush()) {
            Err(error) if error.kind() != ErrorKind::BrokenPipe => {
                Err(Error::new(format!("cannot write to stdout: {error}")))
            }
            _ => Ok(ExitCode::SUCCESS),
        }
    }
}

impl Diff {
    fn text(&self, pending: &Pending, it: &Difference<'_>) -> Result<Vec<u8>, Error> {
        let (paired, path) = (it.paired, shown(&it.paired.change.path));
        let warnings = [
            (it.is_in_conflict(), "CONFLICT: the host has changed this too"),
            (it.run_by_host, "REVIEW: the host runs this by itself"),
        ];
        let warnings = warnings.into_iter().filter_map(|(holds, warning)| holds.then_some(warning));
        if self.name_status {
            let from = paired.from.map(|(from, _)| shown(&from.path) + "\t").unwrap_or_default();
            let (letter, slash) =
                (it.status()[..1].to_uppercase(), if it.is_folder() { "/" } else { "" });
            let warnings: String = warnings.map(|warning| format!("\t# {warning}")).collect();
            return Ok(format!("{letter}\t{from}{path}{slash}{warnings}\n").into());
        }
        let mut text: String = warnings.map(|warning| format!("# {warning}: {path}\n")).collect();
        if it.is_folder() {
            text += &format!("# {} empty folder: {path}\n", it.status());
        }
        let style = if self.binary { Style::Exact } else { Style::Readable };
        Ok([text.into_bytes(), pending.review.patch(paired, style)?].concat())
    }
}
