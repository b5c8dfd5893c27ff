//! `bulkhead restore`.

use std::process::ExitCode;

use clap::Args;

use super::Action;
use crate::error::Error;
use crate::kept;

/// Replace a sandbox's files by a snapshot's. This ends its processes
#[derive(Args)]
pub struct Restore {
    /// The sandbox
    name: String,
    /// The snapshot
    snapshot: String,
}

impl Action for Restore {
    fn run(self) -> Result<ExitCode, Error> {
        kept::named(&self.name)?.restore(&self.snapshot)?.iter().for_each(crate::output::say);
        Ok(ExitCode::SUCCESS)
    }
}
