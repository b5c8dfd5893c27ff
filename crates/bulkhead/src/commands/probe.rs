//! `bulkhead probe`.

use std::process::ExitCode;

use clap::Args;

use super::Action;
use super::check::Shown;
use crate::error::Error;

/// Report which protections hold around this process, in any sandbox or container
#[derive(Args)]
pub struct Probe {
    #[command(flatten)]
    shown: Shown,
}

impl Action for Probe {
    fn run(self) -> Result<ExitCode, Error> {
        self.shown.print(bulkhead_check::probe())
    }
}
