//! `bulkhead pause`.

use std::process::ExitCode;

use clap::Args;

use super::Action;
use crate::error::Error;
use crate::kept;

/// Freeze a sandbox's processes
#[derive(Args)]
pub struct Pause {
    /// The sandboxes
    #[arg(required = true, value_name = "NAME")]
    names: Vec<String>,
}

impl Action for Pause {
    fn run(self) -> Result<ExitCode, Error> {
        kept::each(&self.names, |name| Ok(kept::named(name)?.pause()?))
    }
}
