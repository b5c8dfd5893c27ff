//! `bulkhead secret`.

use std::ffi::OsString;
use std::io::{self, IsTerminal, Read, Write};
use std::process::ExitCode;
use std::time::UNIX_EPOCH;

use bulkhead_plan::secret::Secret as Planned;
use bulkhead_runtime::Home;
use bulkhead_vault::{Value, Vault};
use clap::{Args, Subcommand};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use rustix::termios::{LocalModes, OptionalActions, tcgetattr, tcsetattr};
use serde_json::json;

use super::Action;
use crate::error::Error;
use crate::output;

/// Store, list and remove the secrets that sandboxes use through a handle
#[derive(Args)]
pub struct Secret {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(Subcommand)]
enum Verb {
    /// Store the value on stdin. Running sandboxes use it from their next request
    Set {
        /// The variable that will hold its handle
        #[arg(allow_hyphen_values = true)]
        name: String,
        // Taken only to be refused, because the parser's own message would quote it.
        #[arg(hide = true, allow_hyphen_values = true)]
        misplaced: Vec<OsString>,
    },
    /// List the stored names
    Ls {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Remove a secret. Its handles stop working, also in running sandboxes
    Rm {
        /// The secret
        name: String,
    },
}

impl Action for Secret {
    fn run(self) -> Result<ExitCode, Error> {
        let vault = vault()?;
        match self.verb {
            Verb::Set { name, misplaced } => set(&vault, &name, !misplaced.is_empty())?,
            Verb::Ls { json } => list(&vault, json)?,
            Verb::Rm { name } if vault.remove(&name)? => {}
            Verb::Rm { name } => {
                return Err(Error::new(format!("no secret is named {name}; see `secret ls`")));
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

pub fn vault() -> Result<Vault, Error> {
    let home = Home::find().ok_or_else(|| Error::new("there is no home; set BULKHEAD_HOME"))?;
    Ok(Vault::at(home.path().join(Vault::FOLDER)))
}

fn set(vault: &Vault, name: &str, more_arguments: bool) -> Result<(), Error> {
    if more_arguments || name.contains('=') {
        return Err(Error::new(
            "give the value on stdin: other users and your shell's history can see an argument",
        ));
    }
    if !Planned::is_name(name) {
        return Err(bulkhead_vault::Error::Name.into());
    }
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    let value = if io::stdin().is_terminal() { prompt(name) } else { Value::read(io::stdin()) };
    let value = value.map_err(|cause| Error::new(format!("cannot set {name}: {cause}")))?;
    Ok(vault.set(name, &value)?)
}

/// Reads a line without showing it. The keys are handled here, since the terminal's own line
/// editor cuts a line at 4 KiB, and its Ctrl-C would leave the echo off.
fn prompt(name: &str) -> io::Result<Value> {
    let usual = tcgetattr(io::stdin())?;
    let mut silent = usual.clone();
    silent.local_modes -= LocalModes::ECHO | LocalModes::ICANON | LocalModes::ISIG;
    tcsetattr(io::stdin(), OptionalActions::Now, &silent)?;
    let line = write!(io::stderr(), "Value for {name}: ").and_then(|()| typed_line());
    tcsetattr(io::stdin(), OptionalActions::Flush, &usual)?;
    writeln!(io::stderr())?;
    Value::read(&line?[..])
}

fn typed_line() -> io::Result<Vec<u8>> {
    let mut line = Vec::new();
    for key in io::stdin().lock().bytes() {
        match key? {
            b'\n' | b'\r' | 0x04 => break,
            0x03 => return Err(io::ErrorKind::Interrupted.into()),
            0x15 => line.clear(),
            // A character ends the erasing once its first byte has gone.
            0x08 | 0x7f => while line.pop().is_some_and(|byte| byte & 0xc0 == 0x80) {},
            byte if line.len() <= Value::MAX_BYTES => line.push(byte),
            _ => {}
        }
    }
    Ok(line)
}

fn list(vault: &Vault, json: bool) -> Result<(), Error> {
    let entries = vault.list()?;
    if !json {
        return entries.iter().try_for_each(|entry| output::print(&entry.name));
    }
    let secrets = entries.iter().map(|entry| {
        let updated = entry.updated.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        json!({"name": entry.name, "updated_unix": updated})
    });
    output::print_json(&json!({"version": 1, "secrets": secrets.collect::<Vec<_>>()}))
}
