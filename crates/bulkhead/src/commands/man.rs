//! `bulkhead man`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Args, Command};

use super::{Action, whole};
use crate::error::Error;

/// Write a manual page for each subcommand
#[derive(Args)]
pub struct Man {
    /// Where they go, such as ~/.local/share/man/man1
    folder: PathBuf,
}

impl Action for Man {
    fn run(self) -> Result<ExitCode, Error> {
        let mut root = whole(crate::COMMANDS).disable_help_subcommand(true);
        root.build();
        fs::create_dir_all(&self.folder)
            .and_then(|()| write(&root, &self.folder))
            .map_err(|cause| Error::io("write to", &self.folder, cause))?;
        Ok(ExitCode::SUCCESS)
    }
}

fn write(command: &Command, folder: &Path) -> std::io::Result<()> {
    let source = concat!("Bulkhead ", env!("CARGO_PKG_VERSION"));
    clap_mangen::Man::new(command.clone()).source(source).generate_to(folder)?;
    command.get_subcommands().filter(|it| !it.is_hide_set()).try_for_each(|it| write(it, folder))
}
