//! `bulkhead rm`.

use std::process::ExitCode;

use clap::Args;

use super::Action;
use crate::error::Error;
use crate::kept;
use crate::output::say;
use crate::summary::to_review;

/// Remove a sandbox, with its processes and its files
#[derive(Args)]
pub struct Rm {
    /// The sandboxes
    #[arg(required = true, value_name = "NAME")]
    names: Vec<String>,
    /// Also lose changes that were not applied, and pass over a name that is not there
    #[arg(long, short)]
    force: bool,
}

impl Action for Rm {
    fn run(self) -> Result<ExitCode, Error> {
        kept::each(&self.names, |name| {
            let kept = kept::named(name)?;
            match kept.remove(self.force) {
                Err(_) if self.force && !kept.exists() => {}
                review => to_review(&review?).into_iter().for_each(say),
            }
            Ok(())
        })
    }
}
