//! `bulkhead resume`.

use std::process::ExitCode;

use clap::Args;

use super::Action;
use crate::error::Error;
use crate::kept;

/// Let a paused sandbox go on, or start a stopped one
#[derive(Args)]
pub struct Resume {
    /// The sandboxes
    #[arg(required = true, value_name = "NAME")]
    names: Vec<String>,
}

impl Action for Resume {
    fn run(self) -> Result<ExitCode, Error> {
        kept::each(&self.names, |name| Ok(kept::named(name)?.resume()?))
    }
}
