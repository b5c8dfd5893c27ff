//! `bulkhead setup`. Each thing to set up has a file of its own.

mod apparmor;
mod microvm;
mod wasm;

use std::process::ExitCode;

use clap::{Args, Subcommand};

use super::Action;
use crate::error::Error;

/// Prepare what a tier needs on this host
#[derive(Args)]
pub struct Setup {
    #[command(subcommand)]
    what: What,
}

#[derive(Subcommand)]
enum What {
    Apparmor(apparmor::Apparmor),
    Microvm(microvm::Microvm),
    Wasm(wasm::Wasm),
}

impl Action for Setup {
    fn run(self) -> Result<ExitCode, Error> {
        match self.what {
            What::Apparmor(it) => it.run(),
            What::Microvm(it) => it.run(),
            What::Wasm(it) => it.run(),
        }
    }
}
