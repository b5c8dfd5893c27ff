//! `bulkhead apply`.

use std::path::PathBuf;
use std::process::ExitCode;

use bulkhead_runtime::kept::OnConflict;
use clap::Args;
use serde_json::json;

use super::Action;
use crate::error::Error;
use crate::kept;
use crate::output::{print_json, say, shown};
use crate::summary::{list, to_review};

/// Write a sandbox's changes to the workspace. The status is 1 if the host's own edits conflict
#[derive(Args)]
pub struct Apply {
    /// The sandbox
    name: String,
    /// Only these files and folders
    paths: Vec<PathBuf>,
    /// Apply the paths that are not in conflict
    #[arg(long, conflicts_with = "force")]
    skip_conflicts: bool,
    /// Replace the host's version where there is a conflict
    #[arg(long)]
    force: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Action for Apply {
    fn run(self) -> Result<ExitCode, Error> {
        let (on_conflict, outcome) = match (self.force, self.skip_conflicts) {
            (true, _) => (OnConflict::Overwrite, ""),
            (_, true) => (OnConflict::Skip, "these were left out; --force replaces the host's"),
            _ => (
                OnConflict::Stop,
                "nothing was applied; --skip-conflicts applies the rest, and --force replaces the host's",
            ),
        };
        let kept = kept::named(&self.name)?;
        let applied = kept.apply(&kept::in_workspace(&kept, &self.paths)?, on_conflict)?;
        if self.json {
            let text = |paths: &[PathBuf]| {
                paths.iter().map(|it| it.display().to_string()).collect::<Vec<_>>()
            };
            print_json(&json!({
                "version": 1,
                "applied": text(&applied.paths),
                "conflicts": text(&applied.conflicts),
                "run_by_host": text(&applied.run_by_host),
            }))?;
        }
        let title = format!("conflict: the host has changed files too, so {outcome}");
        let conflicts = list(&title, &applied.conflicts, |path| shown(path));
        to_review(&applied.run_by_host).into_iter().chain(conflicts).for_each(say);
        Ok(u8::from(!applied.conflicts.is_empty()).into())
    }
}
