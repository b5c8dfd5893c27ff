//! `bulkhead ls`.

use std::process::ExitCode;

use bulkhead_runtime::Options;
use bulkhead_runtime::kept::{Info, Kept};
use clap::Args;
use serde_json::{Value, json};

use super::Action;
use crate::error::Error;
use crate::output::{print, print_json, say};
use crate::show::word;
use crate::table::{print_table, roughly, unix};

/// List the long-lived sandboxes
#[derive(Args)]
pub struct Ls {
    /// Print only their names
    #[arg(long, short, conflicts_with = "json")]
    quiet: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Action for Ls {
    fn run(self) -> Result<ExitCode, Error> {
        let all = Kept::all(&Options::default())?;
        // One that is damaged must not hide the others. One that has just gone is no news.
        let known = all.iter().filter_map(|kept| {
            let info = kept.info().inspect_err(|error| _ = kept.exists().then(|| say(error)));
            Some((kept.name(), info.ok()?))
        });
        if self.json {
            print_json(&json!({"version": 1, "sandboxes": known.map(entry).collect::<Vec<_>>()}))?;
        } else if self.quiet {
            all.iter().map(Kept::name).try_for_each(print)?;
        } else {
            print_table(["NAME", "STATE", "TIER", "AGE", "WORKSPACE"], known.map(row).collect())?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn entry((name, info): (&str, Info)) -> Value {
    json!({
        "name": name,
        "state": info.state,
        "tier": info.plan.tier,
        "image": info.plan.image,
        "workspace": info.plan.workspace.map(|it| json!({"path": it.path, "mode": it.mode})),
        "publish": info.plan.network.publish,
        "created": unix(info.created),
        "expires": info.expires.map(unix),
    })
}

fn row((name, Info { plan, state, created, .. }): (&str, Info)) -> [String; 5] {
    let workspace = plan.workspace.map(|it| format!("{} ({})", it.path.display(), word(it.mode)));
    let age = roughly(created.elapsed().unwrap_or_default());
    [name.into(), word(state), plan.tier.name().into(), age, workspace.unwrap_or("none".into())]
}
