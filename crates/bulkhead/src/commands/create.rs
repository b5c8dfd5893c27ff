//! `bulkhead create`.

use std::ffi::OsString;
use std::process::ExitCode;

use bulkhead_runtime::kept::Kept;
use bulkhead_runtime::{Command, Options};
use clap::Args;

use super::{Action, exec, image};
use crate::error::Error;
use crate::flags::PlanFlags;
use crate::{load, output};

/// Make a sandbox that lasts over many commands
#[derive(Args)]
pub struct Create {
    #[command(flatten)]
    flags: PlanFlags,
    /// Start with the files of this snapshot
    #[arg(long, value_name = "SNAPSHOT")]
    from: Option<String>,
    /// A command to start in the background
    #[arg(last = true)]
    command: Vec<OsString>,
}

impl Action for Create {
    fn run(self) -> Result<ExitCode, Error> {
        let mut plan = load::plan(&self.flags)?;
        let _image = image::settle(&mut plan)?;
        let (kept, notes) = Kept::create(&plan, self.from.as_deref(), &Options::default())?;
        notes.iter().for_each(output::say);
        if self.command.is_empty() {
            return Ok(ExitCode::SUCCESS);
        }
        match kept.spawn(&Command::new(self.command))? {
            Ok(_) => Ok(ExitCode::SUCCESS),
            Err(report) => kept.remove(true).map(|_| exec::tell(&report)).map_err(Into::into),
        }
    }
}
