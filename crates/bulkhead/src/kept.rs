//! What the subcommands for long-lived sandboxes share.

use std::path::{Component, Path, PathBuf};
use std::process::ExitCode;

use bulkhead_runtime::kept::Kept;
use bulkhead_runtime::store::Store;
use bulkhead_runtime::{Home, Options};

use crate::error::Error;
use crate::output::{say, shown};

/// The sandbox of this name.
pub fn named(name: &str) -> Result<Kept, Error> {
    Ok(Kept::at(name, &Options::default())?)
}

pub fn store() -> Result<Store, Error> {
    let home =
        Home::find().ok_or_else(|| Error::new("there is no home folder; set BULKHEAD_HOME"))?;
    Ok(home.store())
}

/// Does `act` for every name, also after one has failed.
pub fn each(names: &[String], act: impl Fn(&str) -> Result<(), Error>) -> Result<ExitCode, Error> {
    let mut failures: Vec<_> = names.iter().filter_map(|name| act(name).err()).collect();
    let last = failures.pop();
    failures.iter().for_each(say);
    last.map_or(Ok(ExitCode::SUCCESS), Err)
}

/// Paths as they are from the top of a sandbox's workspace. Relative ones start here if that is in
/// the workspace, and otherwise at its top.
pub fn in_workspace(kept: &Kept, paths: &[PathBuf]) -> Result<Vec<PathBuf>, Error> {
    let top = kept.workspace()?;
    let here =
        std::env::current_dir().ok().filter(|it| it.starts_with(&top)).unwrap_or(top.clone());
    let within = |path: &PathBuf| {
        let mut plain = PathBuf::new();
        here.join(path).components().for_each(|part| match part {
            Component::ParentDir => _ = plain.pop(),
            part => plain.push(part),
        });
        let outside =
            |_| Error::new(format!("{} is not in the workspace, {}", shown(path), shown(&top)));
        plain.strip_prefix(&top).map(Path::to_owned).map_err(outside)
    };
    paths.iter().map(within).collect()
}
