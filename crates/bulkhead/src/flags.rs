//! The flags that shape a plan, built from the policy crate's table.

use std::ffi::OsString;
use std::path::PathBuf;

use bulkhead_policy::{Flag, Flags};
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, value_parser};

use crate::error::Error;

/// What every subcommand that makes a plan takes. Use it with `#[command(flatten)]`.
#[derive(Clone, Debug, Default)]
pub struct PlanFlags {
    /// `--policy`.
    pub policy: Option<PathBuf>,
    /// `--no-policy`.
    pub no_policy: bool,
    given: Vec<(&'static str, OsString)>,
    no_default_workspace: bool,
}

impl PlanFlags {
    /// The last value of `--name`, as it was typed.
    pub fn value(&self, name: &str) -> Option<&OsString> {
        self.given.iter().rev().find(|(own, _)| *own == name).map(|(_, value)| value)
    }

    /// The same with one more flag.
    pub fn and(&self, name: &'static str, value: &str) -> Self {
        let mut more = self.clone();
        more.given.push((name, value.into()));
        more
    }

    /// The same for a subcommand that grants a workspace only when it is asked to.
    pub fn without_default_workspace(&self) -> Self {
        Self { no_default_workspace: true, ..self.clone() }
    }

    /// The same for a ceiling, which no project has a say in.
    pub fn for_a_server(&self) -> Self {
        Self { no_policy: self.policy.is_none(), ..self.without_default_workspace() }
    }

    /// The names of those that were given.
    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.given.iter().map(|(name, _)| *name)
    }

    /// Only the values of `--name`, for the policy crate.
    pub fn only(&self, name: &str) -> Result<Flags, Error> {
        let given = self.given.iter().filter(|(own, _)| *own == name).cloned().collect();
        Self { given, ..Self::default() }.settings()
    }

    /// The flags, for the policy crate.
    pub fn settings(&self) -> Result<Flags, Error> {
        let mut flags = Flags::default();
        if self.no_default_workspace {
            flags.drop_default_workspace();
        }
        for (name, value) in &self.given {
            flags.push(name, value)?;
        }
        Ok(flags)
    }
}

impl Args for PlanFlags {
    fn augment_args(command: Command) -> Command {
        let policy = Arg::new("policy")
            .long("policy")
            .value_name("FILE")
            .value_parser(value_parser!(PathBuf))
            .help("Use this policy, which needs no `trust`, in place of the project's");
        let no_policy = Arg::new("no-policy")
            .long("no-policy")
            .action(ArgAction::SetTrue)
            .conflicts_with("policy")
            .help("Ignore the project's bulkhead.toml");
        let flags = flags_in_use(std::env::args_os()).unwrap_or_else(|| Flag::all().collect());
        command.args([policy, no_policy]).args(flags.into_iter().map(argument))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

/// The flags on a line of the form `run FLAGS -- CMD`. Building only those shortens start-up.
/// Any other line gives `None`, since help and suggestions need them all.
fn flags_in_use(mut args: impl Iterator<Item = OsString>) -> Option<Vec<Flag>> {
    args.nth(1).filter(|subcommand| subcommand == "run")?;
    let mut flags = Vec::new();
    for arg in args.filter(|arg| arg.as_encoded_bytes().starts_with(b"-")) {
        let name = arg.to_str()?.strip_prefix("--")?.split('=').next()?;
        if arg == "--" {
            return Some(flags);
        }
        let flag = Flag::all().find(|flag| flag.name == name)?;
        if !flags.contains(&flag) {
            flags.push(flag);
        }
    }
    None
}

fn argument(flag: Flag) -> Arg {
    let arg = Arg::new(flag.name)
        .long(flag.name)
        .action(ArgAction::Append)
        .value_parser(value_parser!(OsString));
    let arg = match flag.value_name {
        // A negative number gets the policy's message, which says how to lift a limit.
        Some(name) => arg.value_name(name).allow_negative_numbers(true),
        None => arg.num_args(0).default_missing_value("true"),
    };
    match flag.help {
        Some(help) => arg.help(help),
        None => arg.hide(true),
    }
}

impl FromArgMatches for PlanFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = Flag::all().flat_map(|flag| {
            // A flag that was not built was not given.
            let values = matches.try_get_raw(flag.name).ok().flatten().into_iter().flatten();
            values.map(move |value| (flag.name, value.to_owned()))
        });
        Ok(Self {
            policy: matches.get_one("policy").cloned(),
            no_policy: matches.get_flag("no-policy"),
            given: given.collect(),
            no_default_workspace: false,
        })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}
