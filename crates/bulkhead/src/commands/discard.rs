//! `bulkhead discard`.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Args;

use super::Action;
use crate::error::Error;
use crate::kept;

/// Drop a sandbox's changes to the workspace. This ends its processes
#[derive(Args)]
pub struct Discard {
    /// The sandbox
    name: String,
    /// Only these files and folders
    paths: Vec<PathBuf>,
}

impl Action for Discard {
    fn run(self) -> Result<ExitCode, Error> {
        let kept = kept::named(&self.name)?;
        kept.discard(&kept::in_workspace(&kept, &self.paths)?)?;
        Ok(ExitCode::SUCCESS)
    }
}
