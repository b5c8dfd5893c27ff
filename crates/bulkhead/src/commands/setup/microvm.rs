//! `bulkhead setup microvm`.

use std::path::PathBuf;
use std::process::ExitCode;

use bulkhead_plan::Tier;
use bulkhead_runtime::{Home, Options, tier};
use clap::Args;

use crate::commands::Action;
use crate::error::Error;
use crate::flags::PlanFlags;
use crate::load;
use crate::output::{say, shown};

/// Prepare the microvm tier's kernel from the distribution's packages
#[derive(Args)]
pub struct Microvm {
    /// A kernel's .deb, or a folder with its boot and lib/modules (default: Debian's cloud kernel)
    #[arg(long, value_name = "PATH")]
    kernel: Option<PathBuf>,
    /// Save a booted machine, from which runs with these flags' memory, CPUs and --accel start
    #[arg(long)]
    warm: bool,
    #[command(flatten)]
    flags: PlanFlags,
}

impl Action for Microvm {
    fn run(self) -> Result<ExitCode, Error> {
        let home = Home::find().ok_or_else(|| Error::new("there is no home; set BULKHEAD_HOME"))?;
        let mut plan = load::plan(&self.flags)?;
        plan.tier = Tier::Microvm;
        if !self.warm || self.kernel.is_some() || !tier::has_kernel(&home) {
            let release = tier::prepare_kernel(&home, self.kernel.as_deref(), &|step| say(step))?;
            say(format!("the microvm tier's kernel is Linux {}", shown(&release)));
        }
        if self.warm {
            say("booting a machine, to save it");
            let bytes = tier::warm_up(&plan, &Options::default())?;
            say(format!("saved a warm snapshot of {} MiB", bytes >> 20));
        } else if let Err(lack) = tier::check(&plan, &Options::default()) {
            say(lack);
        }
        Ok(ExitCode::SUCCESS)
    }
}
