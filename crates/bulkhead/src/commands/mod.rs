//! The subcommands, one to a file, and the choice among them.

pub mod agent;
pub mod apply;
pub mod audit;
pub mod browser;
pub mod check;
pub mod code;
pub mod completions;
pub mod context;
pub mod cp;
pub mod create;
pub mod diff;
pub mod discard;
pub mod doctor;
pub mod exec;
pub mod export;
pub mod fork;
pub mod harden;
pub mod image;
pub mod init;
pub mod learn;
pub mod login;
pub mod logs;
pub mod ls;
pub mod man;
pub mod mcp;
pub mod pause;
pub mod policy;
pub mod probe;
pub mod proxy;
pub mod restore;
pub mod resume;
pub mod rm;
pub mod rules;
pub mod run;
pub mod secret;
pub mod serve;
pub mod setup;
pub mod snapshot;
pub mod snapshots;
pub mod stats;
pub mod stop;
pub mod token;
pub mod trust;
pub mod volume;
pub mod wasm;
pub mod why;

use std::ffi::OsString;
use std::process::ExitCode;

use bulkhead_sys::deferred::gate;
use clap::error::ErrorKind;
use clap::{ArgMatches, Args, Command};

use crate::error::Error;
use crate::output;

/// A subcommand's arguments, and what it does with them. The type's doc comment is its help.
pub trait Action: Args {
    /// Does it. An error is printed and becomes status 125.
    fn run(self) -> Result<ExitCode, Error>;
}

/// A subcommand that has not been built yet.
pub struct Entry {
    name: &'static str,
    build: fn(Command) -> Command,
    run: fn(&mut ArgMatches) -> Result<ExitCode, Error>,
}

impl Entry {
    /// One whose data is behind a [`gate`], and so costs the others' starts nothing.
    pub const fn of<A: Action>(name: &'static str) -> Self {
        Self {
            name,
            build: |command| gate(|| A::augment_args(command)),
            run: |found| gate(|| A::from_arg_matches_mut(found)?.run()),
        }
    }

    /// One that must itself start quickly. Passing a gate takes most of a millisecond.
    pub const fn quick<A: Action>(name: &'static str) -> Self {
        Self { name, build: A::augment_args, run: |found| A::from_arg_matches_mut(found)?.run() }
    }

    fn command(&self) -> Command {
        (self.build)(Command::new(self.name))
    }
}

/// Runs the subcommand that `args` names. Only that one is built, so the others add nothing to
/// its start-up time.
pub fn dispatch(entries: &[Entry], args: Vec<OsString>) -> Result<ExitCode, Error> {
    let root = match entries.iter().find(|entry| args.get(1).is_some_and(|arg| arg == entry.name)) {
        Some(entry) => root().disable_help_subcommand(true).subcommand(entry.command()),
        None => whole(entries),
    };
    let mut matches = match root.try_get_matches_from(args) {
        Ok(matches) => matches,
        Err(error) => return help_or_usage(&error),
    };
    let chosen = matches.remove_subcommand().and_then(|(name, matches)| {
        Some((entries.iter().find(|entry| entry.name == name)?, matches))
    });
    let (entry, mut matches) = chosen.ok_or_else(|| Error::new("a subcommand is needed"))?;
    (entry.run)(&mut matches)
}

fn root() -> Command {
    Command::new("bulkhead").bin_name("bulkhead").subcommand_required(true)
}

/// The command with every subcommand built.
fn whole(entries: &[Entry]) -> Command {
    root()
        .version(env!("CARGO_PKG_VERSION"))
        .about("Runs an AI agent, or its code, so that it reaches only what it was granted")
        .arg_required_else_help(true)
        .subcommands(entries.iter().map(Entry::command))
}

fn help_or_usage(error: &clap::Error) -> Result<ExitCode, Error> {
    let text = error.to_string();
    let text = text.lines().map(output::shown).collect::<Vec<_>>().join("\n");
    match error.kind() {
        ErrorKind::DisplayHelp | ErrorKind::DisplayVersion => {
            output::print(text).map(|()| ExitCode::SUCCESS)
        }
        ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => {
            Err(Error::new(format!("a subcommand is needed\n\n{text}")))
        }
        _ => Err(Error::new(text.strip_prefix("error: ").unwrap_or(&text))),
    }
}
