//! `bulkhead init`.
//!
//! What it writes is trusted without review, so every word of it comes from the tables here. The
//! project's files only choose among them.

mod agent;
mod project;

use std::fs::Permissions;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::ExitCode;

use clap::Args;

use self::agent::Agent;
use self::project::Project;
use super::Action;
use crate::error::Error;
use crate::load::{self, FILE_NAME};
use crate::output::{self, shown};
use crate::trust;

/// Write a short bulkhead.toml for the project in this folder, and trust it
#[derive(Args)]
pub struct Init {
    /// Also grant what this coding agent needs
    #[arg(long, ignore_case = true)]
    agent: Option<Agent>,
    /// Replace an existing bulkhead.toml
    #[arg(long)]
    force: bool,
    /// Print the policy, and neither write nor trust it
    #[arg(long)]
    print: bool,
}

impl Action for Init {
    fn run(self) -> Result<ExitCode, Error> {
        let folder = load::cwd()?;
        let policy = compose(&Project::survey(&folder)?, self.agent);
        if self.print {
            return output::print(policy.trim_end()).map(|()| ExitCode::SUCCESS);
        }
        let path = folder.join(FILE_NAME);
        let outer = load::find(&folder)?.filter(|found| *found != path);
        write(&folder, &path, &policy, self.force)?;
        trust::grant(&path, policy.as_bytes())
            .map_err(|cause| Error::new(format!("wrote {}, but {cause}", shown(&path))))?;
        output::say(format_args!("wrote and trusted {FILE_NAME}; see `bulkhead policy show`"));
        if let Some(outer) = outer {
            output::say(format_args!("{} no longer applies in this folder", shown(outer)));
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// A rename replaces a planted link, where a plain write would follow it.
fn write(folder: &Path, path: &Path, policy: &str, replace: bool) -> Result<(), Error> {
    let attempt = || -> io::Result<()> {
        let mode = Permissions::from_mode(0o666);
        let mut draft = tempfile::Builder::new().permissions(mode).tempfile_in(folder)?;
        draft.write_all(policy.as_bytes())?;
        if replace { draft.persist(path) } else { draft.persist_noclobber(path) }?;
        Ok(())
    };
    attempt().map_err(|cause| match cause.kind() {
        io::ErrorKind::AlreadyExists => {
            Error::new(format!("{} exists; add --force to replace it", shown(path)))
        }
        _ => Error::io("write", path, cause),
    })
}

fn compose(project: &Project, agent: Option<Agent>) -> String {
    let needs = agent.map(Agent::needs);
    let mut text = String::from(
        "# What `bulkhead run` grants here, besides this folder.\n\
         # After an edit, check it with `bulkhead policy show` and run `bulkhead trust`.\n\
         version = 1\n",
    );
    text += if project.builds || needs.is_some() {
        "profile = \"dev\" # limits sized for builds and test suites\n"
    } else {
        "profile = \"agent\" # tight limits; \"dev\" is sized for builds\n"
    };

    text += "\n[files]\n# Files whose contents are withheld.\n";
    text += &match &project.secrets[..] {
        [] => "# hide = [\".env\"]\n".into(),
        globs => format!("hide = [{}]\n", quoted(globs)),
    };

    if let Some(needs) = needs {
        text += "\n# The agent gets a handle, and the key stays outside. Each is your variable of that\n\
                 # name, unless `bulkhead secret set` has stored one.";
        for (name, host) in needs.keys {
            text += &format!("\n[secrets.{name}]\nhosts = [\"{host}\"]\noptional = true\n");
            // Google's API also takes the key in the URL, and some clients put it there.
            text += if *host == "@gemini" { "query = [\"key\"]\n" } else { "" };
        }
        if !needs.quiet.is_empty() {
            text +=
                "\n[env.set]\n# Turns off update checks and other calls that would be denied.\n";
            text.extend(needs.quiet.iter().map(|(name, value)| format!("{name} = \"{value}\"\n")));
        }
    }

    let mut hosts = String::new();
    let mut add = |rules: &[&str], reason: &str| {
        if !rules.is_empty() {
            hosts += &format!("    {}, # {reason}\n", quoted(rules));
        }
    };
    for (rules, reason) in needs.map(|needs| needs.hosts).unwrap_or_default() {
        add(rules, reason);
    }
    add(&project.registries, "this project's dependencies");
    add(&project.git_hosts, "its git remotes; data can also be pushed to any account there");
    text += "\n[network]\n# Every other host is refused.\n";
    text += &match hosts.as_str() {
        "" => "allow = [] # such as \"@pypi\" or \"db.example.com:5432\"\n".into(),
        hosts => format!("allow = [\n{hosts}]\n"),
    };
    if let Some(needs) = needs {
        text += "\n";
        text.extend(needs.note.lines().map(|line| format!("# {line}\n")));
    }
    text
}

fn quoted(items: &[&str]) -> String {
    items.iter().map(|item| format!("\"{item}\"")).collect::<Vec<_>>().join(", ")
}
