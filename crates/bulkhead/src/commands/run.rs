//! `bulkhead run`.

use std::ffi::OsString;
use std::process::ExitCode;

use clap::Args;

use super::Action;
use crate::error::Error;
use crate::flags::PlanFlags;
use crate::load;

/// Run a command in a sandbox
#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    flags: PlanFlags,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Action for Run {
    fn run(self) -> Result<ExitCode, Error> {
        let plan = load::plan(&self.flags)?;
        Err(Error::new(format!("the {} tier is not available", plan.tier.name())))
    }
}
