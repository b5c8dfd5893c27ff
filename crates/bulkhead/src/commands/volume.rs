//! `bulkhead volume`.

use std::process::ExitCode;

use bulkhead_plan::text::size;
use bulkhead_runtime::Options;
use bulkhead_runtime::kept::Kept;
use bulkhead_runtime::store::{Store, measure};
use clap::{Args, Subcommand};
use serde_json::json;

use super::Action;
use crate::error::Error;
use crate::kept;
use crate::output::print_json;
use crate::table::print_table;

/// List and remove the folders that --volume makes
#[derive(Args)]
pub struct Volume {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(Subcommand)]
enum Verb {
    /// List the volumes
    Ls {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Remove volumes that no sandbox has, with their files
    Rm {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
}

impl Action for Volume {
    fn run(self) -> Result<ExitCode, Error> {
        let store = kept::store()?;
        let sandboxes = Kept::all(&Options::default())?;
        let plans: Vec<_> =
            sandboxes.iter().filter_map(|it| Some((it.name(), it.info().ok()?.plan))).collect();
        let users = |volume: &str| -> Vec<&str> {
            let has_it =
                plans.iter().filter(|(_, plan)| plan.volumes.iter().any(|it| it.name == volume));
            has_it.map(|(name, _)| *name).collect()
        };
        match self.verb {
            Verb::Ls { json } => list(&store, json, users).map(|()| ExitCode::SUCCESS),
            Verb::Rm { names } => kept::each(&names, |name| match users(name).first() {
                Some(user) => Err(Error::new(format!(
                    "the sandbox {user} has the volume {name}; remove that first"
                ))),
                None => Ok(store.remove_volume(name)?),
            }),
        }
    }
}

fn list<'a>(store: &Store, json: bool, users: impl Fn(&str) -> Vec<&'a str>) -> Result<(), Error> {
    let names = store.volumes()?;
    let all = names.iter().map(|name| {
        (name, store.volume_files(name).ok().and_then(|it| measure(&it, &mut || true)))
    });
    if json {
        let all = all
            .map(|(name, bytes)| json!({"name": name, "bytes": bytes, "sandboxes": users(name)}));
        return print_json(&json!({"version": 1, "volumes": all.collect::<Vec<_>>()}));
    }
    let rows = all
        .map(|(name, bytes)| [name.clone(), bytes.map_or("?".into(), size), users(name).join(" ")]);
    print_table(["NAME", "SIZE", "SANDBOXES"], rows.collect())
}
