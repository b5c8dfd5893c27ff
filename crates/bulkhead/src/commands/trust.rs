//! `bulkhead trust`.

use std::path::{self, Path, PathBuf};
use std::process::ExitCode;

use bulkhead_policy::Flags;
use clap::Args;
use serde_json::json;

use super::Action;
use crate::error::Error;
use crate::load::{self, FILE_NAME, Source};
use crate::output::{self, shown};
use crate::{show, trust};

/// Accept a project's policy as it now stands, so that `run` will use it
#[derive(Args)]
pub struct Trust {
    /// The policy, or its folder (default: the one that `run` would use here)
    file: Option<PathBuf>,
    /// Stop trusting it
    #[arg(long)]
    revoke: bool,
    /// List the policies that were trusted, and whether they still are
    #[arg(long, conflicts_with_all = ["file", "revoke"])]
    list: bool,
    /// Print JSON
    #[arg(long, conflicts_with = "revoke")]
    json: bool,
}

impl Action for Trust {
    fn run(self) -> Result<ExitCode, Error> {
        if self.list {
            list(self.json)?;
        } else if self.revoke {
            revoke(self.file)?;
        } else {
            grant(&target(self.file)?, self.json)?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn target(file: Option<PathBuf>) -> Result<PathBuf, Error> {
    match file {
        Some(folder) if folder.is_dir() => load::identity(&folder.join(FILE_NAME)),
        Some(file) => load::identity(&file),
        None => {
            let cwd = load::cwd()?;
            Ok(load::find(&cwd)?.unwrap_or_else(|| cwd.join(FILE_NAME)))
        }
    }
}

fn grant(path: &Path, as_json: bool) -> Result<(), Error> {
    if path.symlink_metadata().is_err() {
        return Err(Error::new(format!("there is no {}; `bulkhead init` writes one", shown(path))));
    }
    let cwd = load::cwd()?;
    let source = Source::of_project(path.to_owned())?;
    let resolved = load::resolve(Some(&source.parse(&cwd)?), &Flags::default(), &cwd)?;
    trust::grant(path, &source.bytes)?;
    let path = path.to_string_lossy();
    if as_json {
        let mut plan = show::json(&resolved);
        plan["policy"] = json!({"path": path, "trust": "trusted"});
        return output::print_json(&plan);
    }
    let policy = show::row("policy", &format!("{path} (trusted)"));
    output::print(format_args!("{policy}\n{}", show::text(&resolved)))
}

fn revoke(file: Option<PathBuf>) -> Result<(), Error> {
    // The project may be gone, and its record is then known by the path that `--list` prints.
    let path = match (target(file.clone()), file) {
        (Err(_), Some(file)) => path::absolute(file)?,
        (path, _) => path?,
    };
    if trust::revoke(&path)? || trust::revoke(&path.join(FILE_NAME))? {
        return Ok(());
    }
    Err(Error::new(format!("{} was not trusted; see `bulkhead trust --list`", shown(path))))
}

fn list(as_json: bool) -> Result<(), Error> {
    let records = trust::list()?;
    let state = |record: &trust::Record| match load::read_regular(Path::new(&record.path)) {
        Ok(bytes) if trust::sha256(&bytes) == record.sha256 => "trusted",
        Ok(_) => "changed",
        Err(_) => "missing",
    };
    if as_json {
        let rows =
            records.iter().map(|r| json!({"path": r.path, "sha256": r.sha256, "trust": state(r)}));
        return output::print_json(&rows.collect());
    }
    records.iter().try_for_each(|record| output::print(show::row(state(record), &record.path)))
}
