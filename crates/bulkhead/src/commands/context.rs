//! `bulkhead context`.

use std::process::ExitCode;

use bulkhead_runtime::Home;
use bulkhead_tools::code::named::Contexts;
use clap::{Args, Subcommand};
use serde_json::json;

use super::Action;
use crate::error::Error;
use crate::output::{self, shown};
use crate::summary::summarise;

/// List, interrupt or end the contexts that `code --context` has started
#[derive(Args)]
pub struct Context {
    #[command(subcommand)]
    action: Verb,
}

#[derive(Subcommand)]
enum Verb {
    /// List them
    Ls {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Interrupt the code that one is running; its variables stay
    Interrupt { name: String },
    /// End one
    Rm { name: String },
}

pub fn contexts() -> Result<Contexts, Error> {
    let home = Home::find().ok_or_else(|| Error::new("contexts need a home; set BULKHEAD_HOME"))?;
    Ok(Contexts::at(&home)?)
}

impl Action for Context {
    fn run(self) -> Result<ExitCode, Error> {
        let contexts = contexts()?;
        let open = |name: &str| {
            let missing = || {
                Error::new(format!(
                    "there is no context {}; `bulkhead context ls` lists them",
                    shown(name)
                ))
            };
            contexts.open(name)?.ok_or_else(missing)
        };
        match self.action {
            Verb::Ls { json: true } => {
                let all = contexts.list()?.into_iter();
                let all = all.map(|(name, it)| json!({"name": name, "language": it.language, "tier": it.tier, "sandbox": it.name}));
                output::print_json(&all.collect())?;
            }
            Verb::Ls { json: false } => {
                for (name, about) in contexts.list()? {
                    output::print(format_args!(
                        "{name:<24} {:<11} {}",
                        about.language.name(),
                        about.tier.name()
                    ))?;
                }
            }
            Verb::Interrupt { name } => open(&name)?.interrupter().interrupt(),
            Verb::Rm { name } => {
                open(&name)?.close()?.iter().flat_map(summarise).for_each(output::say)
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}
