//! `bulkhead diff`.

use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use bulkhead_runtime::kept::Pending;
use bulkhead_runtime::store::Kind;
use bulkhead_runtime::store::review::{Change, Paired, Style, Version};
use clap::Args;
use serde_json::{Value, json};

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
            self.json
                || named_git
                || !it.is_gits_own()
                || it.conflict
                || !self.binary && pending.run_by_host.contains(&it.path)
        };
        let (changes, gits): (Vec<_>, Vec<_>) =
            pending.select(&paths)?.into_iter().partition(is_shown);
        let paired = pending.review.pair(&changes)?;
        if self.json {
            let changes: Vec<_> = paired.iter().map(|it| entry(&pending, it)).collect();
            print_json(&json!({"version": 1, "workspace": pending.workspace, "changes": changes}))?;
            return Ok(ExitCode::SUCCESS);
        }
        let mut out = BufWriter::new(io::stdout().lock());
        let mut written = Ok(());
        for one in paired.iter().filter(|it| !is_plain_folder(it, &changes)) {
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
    fn text(&self, pending: &Pending, paired: &Paired<'_>) -> Result<Vec<u8>, Error> {
        let (change, path) = (paired.change, shown(&paired.change.path));
        let warnings = [
            (is_in_conflict(paired), "CONFLICT: the host has changed this too"),
            (pending.run_by_host.contains(&change.path), "REVIEW: the host runs this by itself"),
        ];
        let warnings = warnings.into_iter().filter_map(|(holds, warning)| holds.then_some(warning));
        if self.name_status {
            let from = paired.from.map(|(from, _)| shown(&from.path) + "\t").unwrap_or_default();
            let (letter, slash) =
                (status(paired)[..1].to_uppercase(), if is_folder(change) { "/" } else { "" });
            let warnings: String = warnings.map(|warning| format!("\t# {warning}")).collect();
            return Ok(format!("{letter}\t{from}{path}{slash}{warnings}\n").into());
        }
        let mut text: String = warnings.map(|warning| format!("# {warning}: {path}\n")).collect();
        if is_folder(change) {
            text += &format!("# {} empty folder: {path}\n", status(paired));
        }
        let style = if self.binary { Style::Exact } else { Style::Readable };
        Ok([text.into_bytes(), pending.review.patch(*paired, style)?].concat())
    }
}

fn is_folder(change: &Change) -> bool {
    [&change.old, &change.new].into_iter().flatten().all(|it| it.kind == Kind::Folder)
}

/// A folder that comes or goes with what is in it needs no line of its own.
fn is_plain_folder(paired: &Paired<'_>, all: &[&Change]) -> bool {
    let change = paired.change;
    let next = all.get(all.partition_point(|other| other.path <= change.path));
    is_folder(change)
        && !change.conflict
        && next.is_some_and(|next| next.path.starts_with(&change.path))
}

fn is_in_conflict(paired: &Paired<'_>) -> bool {
    paired.change.conflict || paired.from.is_some_and(|(from, _)| from.conflict)
}

fn status(paired: &Paired<'_>) -> &'static str {
    match (paired.from, &paired.change.old, &paired.change.new) {
        (Some(_), ..) => "renamed",
        (_, None, _) => "added",
        (_, _, None) => "deleted",
        _ => "modified",
    }
}

fn entry(pending: &Pending, paired: &Paired<'_>) -> Value {
    let version = |it: &Option<Version>| {
        it.as_ref()
            .map(|it| json!({"kind": it.kind, "mode": format!("{:o}", it.mode), "bytes": it.len}))
    };
    let (change, from) = (paired.change, paired.from.map(|(from, _)| from));
    json!({
        "path": change.path.to_string_lossy(),
        "status": status(paired),
        "from": from.map(|from| from.path.to_string_lossy()),
        "old": version(&from.unwrap_or(change).old),
        "new": version(&change.new),
        "conflict": is_in_conflict(paired),
        "run_by_host": pending.run_by_host.contains(&change.path),
    })
}
