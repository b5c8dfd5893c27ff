//! `bulkhead stop`.

use std::process::ExitCode;

use clap::Args;

use super::Action;
use crate::error::Error;
use crate::kept;
use crate::output::say;
use crate::summary::to_review;

/// End a sandbox's processes, and keep its files
#[derive(Args)]
pub struct Stop {
    /// The sandboxes
    #[arg(required = true, value_name = "NAME")]
    names: Vec<String>,
}

impl Action for Stop {
    fn run(self) -> Result<ExitCode, Error> {
        kept::each(&self.names, |name| {
            to_review(&kept::named(name)?.stop()?).into_iter().for_each(say);
            Ok(())
        })
    }
}
