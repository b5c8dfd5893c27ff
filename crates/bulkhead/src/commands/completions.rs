//! `bulkhead completions`.

use std::process::ExitCode;

use clap::Args;
use clap_complete::Shell;

use super::{Action, whole};
use crate::error::Error;
use crate::output::print;

/// Print the script with which a shell completes Bulkhead's subcommands and flags
#[derive(Args)]
pub struct Completions {
    /// The shell that will load it
    #[arg(ignore_case = true)]
    shell: Shell,
}

impl Action for Completions {
    fn run(self) -> Result<ExitCode, Error> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut whole(crate::COMMANDS), "bulkhead", &mut script);
        print(String::from_utf8(script)?.trim_end()).map(|()| ExitCode::SUCCESS)
    }
}
