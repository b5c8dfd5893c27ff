//! `bulkhead doctor`.

use std::process::ExitCode;

use bulkhead_plan::report::LayerState;
use bulkhead_runtime::doctor::{Finding, examine};
use clap::Args;
use serde_json::json;

use super::Action;
use crate::error::Error;
use crate::output::{print, print_json};

/// Show which protections this host has, and how to get the rest
#[derive(Args)]
pub struct Doctor {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Action for Doctor {
    fn run(self) -> Result<ExitCode, Error> {
        let findings = examine();
        let ready = findings.iter().all(|it| !it.essential || it.state == LayerState::Enforced);
        if self.json {
            let row = |it: &Finding| json!({"name": it.name, "state": it.state, "detail": it.detail, "fix": it.fix});
            let checks: Vec<_> = findings.iter().map(row).collect();
            print_json(&json!({"version": 1, "ready": ready, "checks": checks}))?;
        } else {
            findings.iter().map(line).try_for_each(print)?;
            print(if ready { "\nSandboxes can run here." } else { "\nNo sandbox can run here." })?;
        }
        Ok(u8::from(!ready).into())
    }
}

fn line(Finding { name, state, detail, fix, .. }: &Finding) -> String {
    let state = match state {
        LayerState::Enforced => "present",
        LayerState::Partial => "partial",
        _ => "missing",
    };
    let fix = fix.as_ref().map(|fix| format!("\n{:23}fix: {fix}", "")).unwrap_or_default();
    format!("{name:14}{state:9}{detail}{fix}")
}
