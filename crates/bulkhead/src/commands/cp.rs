//! `bulkhead cp`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Args;

use super::Action;
use crate::error::Error;
use crate::kept;
use crate::output::{say, shown};
use crate::summary::list;

/// Copy a file or a folder into or out of a sandbox
#[derive(Args)]
pub struct Cp {
    /// NAME:PATH, or a path on the host. FOLDER/. copies the folder's contents
    source: PathBuf,
    /// A path on the host, or NAME:PATH
    destination: PathBuf,
}

impl Action for Cp {
    fn run(self) -> Result<ExitCode, Error> {
        let copied = match (inside(&self.source), inside(&self.destination)) {
            (Some((name, path)), None) => kept::named(name)?.copy_out(path, &self.destination)?,
            (None, Some((name, path))) => kept::named(name)?.copy_in(&self.source, path)?,
            _ => {
                return Err(Error::new(
                    "one side must be NAME:PATH and the other a host path; write ./ before a host path with a `:`",
                ));
            }
        };
        list("left out, as sockets, FIFOs and devices are not copied", &copied.skipped, |path| {
            shown(path)
        })
        .into_iter()
        .for_each(say);
        Ok(ExitCode::SUCCESS)
    }
}

fn inside(text: &Path) -> Option<(&str, &Path)> {
    let bytes = text.as_os_str().as_bytes();
    let (name, path) = bytes.split_at(bytes.iter().position(|byte| *byte == b':')?);
    let name = str::from_utf8(name).ok().filter(|name| !name.contains('/'))?;
    Some((name, Path::new(OsStr::from_bytes(if path.len() > 1 { &path[1..] } else { b"." }))))
}
