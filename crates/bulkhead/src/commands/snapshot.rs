//! `bulkhead snapshot`.

use std::process::ExitCode;

use clap::Args;

use super::Action;
use crate::error::Error;
use crate::kept;

/// Save a sandbox's home, temporary folders and changes under review. On the native tier it holds files, not running processes
#[derive(Args)]
pub struct Snapshot {
    /// The sandbox
    name: String,
    /// A name for the snapshot
    snapshot: String,
    /// Replace a snapshot of that name
    #[arg(long)]
    force: bool,
}

impl Action for Snapshot {
    fn run(self) -> Result<ExitCode, Error> {
        kept::named(&self.name)?.snapshot(&self.snapshot, self.force)?;
        Ok(ExitCode::SUCCESS)
    }
}
