//! `bulkhead harden`.

use std::process::ExitCode;

use bulkhead_check::Choices;
use clap::Args;

use super::Action;
use super::check::Input;
use crate::error::Error;
use crate::output;

/// Print a diff that fixes what `check` finds, or apply it
#[derive(Args)]
pub struct Harden {
    #[command(flatten)]
    input: Input,
    /// Change the files
    #[arg(long)]
    write: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// The user for a container that runs as root or names none
    #[arg(long, value_name = "UID[:GID]", default_value = "1000:1000")]
    user: String,
    /// The memory for a container without a limit
    #[arg(long, value_name = "SIZE", default_value = "2g")]
    memory: String,
    /// The cores for a container without a limit
    #[arg(long, value_name = "N", default_value_t = 1.0)]
    cpus: f64,
    /// The processes for a container without a limit
    #[arg(long, value_name = "N", default_value_t = 512)]
    pids: u32,
}

impl Action for Harden {
    fn run(self) -> Result<ExitCode, Error> {
        let choices =
            Choices::new(&self.user, &self.memory, self.cpus, self.pids).map_err(Error::new)?;
        let hardening =
            bulkhead_check::harden(&self.input.request()?, &choices).map_err(|errors| {
                errors.iter().for_each(output::say);
                Error::new("nothing was changed")
            })?;
        if self.write {
            hardening.write()?;
        }
        if self.json {
            output::print(hardening.to_json(self.write))?;
        } else {
            hardening.diff().strip_suffix('\n').map_or(Ok(()), output::print)?;
            output::say(hardening.to_text(self.write));
        }
        Ok(ExitCode::SUCCESS)
    }
}
