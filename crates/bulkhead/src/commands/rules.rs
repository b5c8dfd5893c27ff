//! `bulkhead rules`.

use std::process::ExitCode;

use bulkhead_plan::host::HostRule;
use bulkhead_runtime::rules::{self, Change};
use clap::Args;
use serde_json::json;

use super::{Action, audit};
use crate::error::Error;
use crate::output::{print, print_json, shown};
use crate::show::row;

/// Show or change the host rules of a running sandbox
#[derive(Args)]
pub struct Rules {
    /// The sandbox's name, or its log's id
    name: String,
    /// Allow a name, *.wildcard or @preset
    #[arg(long, value_name = "HOST[:PORT]")]
    allow: Vec<String>,
    /// Refuse a host, and reset its open connections
    #[arg(long, value_name = "HOST[:PORT]")]
    deny: Vec<String>,
    /// Remove an allow rule, and reset the connections that needed it
    #[arg(long, value_name = "RULE")]
    remove_allow: Vec<String>,
    /// Remove a deny rule
    #[arg(long, value_name = "RULE")]
    remove_deny: Vec<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Action for Rules {
    fn run(self) -> Result<ExitCode, Error> {
        // What narrows comes first, so that a failure halfway never leaves more open than asked.
        let changes = [
            read(&self.deny, Change::Deny)?,
            read(&self.remove_allow, Change::RemoveAllow)?,
            read(&self.allow, Change::Allow)?,
            read(&self.remove_deny, Change::RemoveDeny)?,
        ];
        let mut running = audit::named(&self.name)?;
        running.retain(|log| log.is_running());
        let name = shown(&self.name);
        let now = match &running[..] {
            [log] => rules::change(log, &changes.concat())?,
            [] => return Err(Error::new(format!("{name} is not running"))),
            several => {
                let ids: Vec<_> = several.iter().map(|log| shown(&log.id)).collect();
                return Err(Error::new(format!(
                    "several sandboxes run as {name}; give one's id: {}",
                    ids.join(", ")
                )));
            }
        };
        if self.json {
            print_json(&json!({"version": 1, "allow": now.allow, "deny": now.deny}))?;
        } else {
            let allowed = now.allow.iter().map(|rule| row("allow", &rule.to_string()));
            allowed
                .chain(now.deny.iter().map(|rule| row("deny", &rule.to_string())))
                .try_for_each(print)?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn read(texts: &[String], change: fn(HostRule) -> Change) -> Result<Vec<Change>, Error> {
    let rules = texts
        .iter()
        .map(|text| bulkhead_policy::host_rules(text).map_err(|why| Error::new(shown(why))));
    Ok(rules.collect::<Result<Vec<_>, _>>()?.into_iter().flatten().map(change).collect())
}
