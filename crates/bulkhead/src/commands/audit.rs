//! `bulkhead audit`.

mod show;
mod table;
mod verify;

use std::process::ExitCode;

use bulkhead_audit::{Entry, Store};
use bulkhead_runtime::Home;
use clap::{Args, Subcommand};
use serde_json::json;

use super::Action;
use crate::error::Error;
use crate::output::{print, print_json, say, shown};
use crate::show::size;

/// Read and verify what sandboxes did
#[derive(Args)]
pub struct Audit {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(Subcommand)]
enum Verb {
    Show(show::Show),
    Verify(verify::Verify),
    /// List the logs, oldest first
    Ls {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print the path of a sandbox's newest log
    Path {
        /// The sandbox's name, or a log's id
        name: String,
    },
    /// Print the public key that checks this host's logs elsewhere
    Key,
    Limits(Limits),
}

/// Show or set how large logs grow and how long they are kept, and remove those past that
#[derive(Args)]
struct Limits {
    /// The size of one log, or `none`. A sandbox whose log is full gets no more traffic
    #[arg(long, value_name = "SIZE")]
    each: Option<String>,
    /// The size of all logs together, or `none`
    #[arg(long, value_name = "SIZE")]
    total: Option<String>,
    /// Days that a log is kept, or `none`
    #[arg(long)]
    days: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Action for Audit {
    fn run(self) -> Result<ExitCode, Error> {
        match self.verb {
            Verb::Show(show) => show.run(),
            Verb::Verify(verify) => return verify.run(),
            Verb::Ls { json } => list(json),
            Verb::Path { name } => {
                named(&name)?.last().map_or(Ok(()), |log| print(shown(&log.path)))
            }
            Verb::Key => print(store()?.public_key()?),
            Verb::Limits(limits) => limits.run(),
        }
        .map(|()| ExitCode::SUCCESS)
    }
}

fn store() -> Result<Store, Error> {
    let home =
        Home::find().ok_or_else(|| Error::new("there is no home folder; set BULKHEAD_HOME"))?;
    Ok(home.audit())
}

fn all() -> Result<Vec<Entry>, Error> {
    store()?.list().map_err(|cause| Error::new(format!("cannot list the audit logs: {cause}")))
}

/// The logs of the sandboxes with a name, oldest first; or the one with that id or path.
pub fn named(name: &str) -> Result<Vec<Entry>, Error> {
    let logs: Vec<_> = match Entry::at(name) {
        Some(log) => vec![log],
        None => all()?.into_iter().filter(|log| log.name == name || log.id == name).collect(),
    };
    match logs.is_empty() {
        true => Err(Error::new(format!(
            "{} has no audit log; `bulkhead audit ls` lists them",
            shown(name)
        ))),
        false => Ok(logs),
    }
}

fn list(json: bool) -> Result<(), Error> {
    let logs = all()?;
    let bytes = |log: &Entry| log.path.metadata().map_or(0, |file| file.len());
    if json {
        let row = |log: &Entry| {
            let path = log.path.to_string_lossy();
            json!({"name": log.name, "id": log.id, "path": path, "bytes": bytes(log), "running": log.is_running()})
        };
        return print_json(
            &json!({"version": 1, "logs": logs.iter().map(row).collect::<Vec<_>>()}),
        );
    }
    logs.iter().try_for_each(|log| {
        let state = if log.is_running() { "  (running)" } else { "" };
        print(format!("{}  {:>7}  {}{state}", shown(&log.id), size(bytes(log)), shown(&log.name)))
    })
}

impl Limits {
    fn run(self) -> Result<(), Error> {
        let store = store()?;
        let before = store.limits()?;
        let mut limits = before;
        for (flag, text, limit) in [
            ("each", &self.each, &mut limits.each_bytes),
            ("total", &self.total, &mut limits.total_bytes),
        ] {
            if let Some(text) = text {
                *limit = bulkhead_policy::size(text)
                    .map_err(|why| Error::new(format!("--{flag}: {}", shown(why))))?;
            }
        }
        limits.days = match self.days.as_deref().map(str::trim) {
            None => limits.days,
            Some(text) if text.eq_ignore_ascii_case("none") => None,
            Some(text) => Some(text.parse().ok().filter(|days| *days > 0).ok_or_else(|| {
                Error::new(format!(
                    "--days: `{}` is no number of days; give one above 0, or `none`",
                    shown(text)
                ))
            })?),
        };
        if limits != before {
            store.set_limits(limits)?;
            say(format_args!("removed {} logs", store.prune()?));
        }
        if self.json {
            let bulkhead_audit::Limits { each_bytes, total_bytes, days, .. } = limits;
            return print_json(
                &json!({"version": 1, "each_bytes": each_bytes, "total_bytes": total_bytes, "days": days}),
            );
        }
        let [each, total, days] = [
            limits.each_bytes.map(size),
            limits.total_bytes.map(size),
            limits.days.map(|it| it.to_string()),
        ]
        .map(|limit| limit.unwrap_or_else(|| "none".into()));
        print(format!("each   {each}\ntotal  {total}\ndays   {days}"))
    }
}
