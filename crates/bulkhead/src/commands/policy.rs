//! `bulkhead policy`.

use std::process::ExitCode;

use clap::{Args, Subcommand};
use serde_json::json;

use super::Action;
use crate::error::Error;
use crate::flags::PlanFlags;
use crate::load::Request;
use crate::{output, show};

/// Show what a policy grants, or the policy format
#[derive(Args)]
#[command(subcommand_required = true, arg_required_else_help = true)]
pub struct Policy {
    #[command(subcommand)]
    what: What,
}

#[derive(Subcommand)]
enum What {
    /// Print what `run` would grant with the same flags, whether or not the policy is trusted
    Show {
        /// Print JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        flags: PlanFlags,
    },
    /// Print the JSON Schema of bulkhead.toml
    Schema {
        /// Changes nothing: the schema is always JSON
        #[arg(long, hide = true)]
        json: bool,
    },
}

impl Action for Policy {
    fn run(self) -> Result<ExitCode, Error> {
        match self.what {
            What::Show { json, flags } => print_plan(&flags, json)?,
            What::Schema { .. } => output::print(bulkhead_policy::schema())?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn print_plan(flags: &PlanFlags, as_json: bool) -> Result<(), Error> {
    let request = Request::new(flags)?;
    let resolved = request.resolve()?;
    let source = match &request.source {
        Some(source) => Some((source.path.to_string_lossy(), source.standing()?)),
        None => None,
    };
    if as_json {
        let mut plan = show::json(&resolved);
        plan["policy"] = json!(
            source.as_ref().map(|(path, trust)| json!({"path": path, "trust": trust.name()}))
        );
        output::print_json(&plan)?;
    } else {
        let policy = source.as_ref().map(|(path, trust)| format!("{path} ({})", trust.name()));
        let policy = show::row("policy", policy.as_deref().unwrap_or("none"));
        output::print(format_args!("{policy}\n{}", show::text(&resolved)))?;
    }
    if let Some((source, (_, standing))) = request.source.as_ref().zip(source)
        && !standing.is_usable()
    {
        let path = output::shell_word(&source.path);
        output::say(format_args!("`run` refuses this policy until `bulkhead trust {path}`"));
    }
    Ok(())
}
