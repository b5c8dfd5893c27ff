//! `bulkhead doctor`.

use std::process::ExitCode;

use bulkhead_check::Status;
use bulkhead_plan::report::LayerState;
use bulkhead_runtime::doctor::{Finding, examine, tiers};
use clap::Args;
use serde_json::json;

use super::Action;
use crate::error::Error;
use crate::output::{print, print_json, shown};

/// Show which protections this host has, and how to get the rest
#[derive(Args)]
pub struct Doctor {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Action for Doctor {
    fn run(self) -> Result<ExitCode, Error> {
        let (findings, tiers) = (examine(), tiers());
        let ready = findings.iter().all(|it| !it.essential || it.state == LayerState::Enforced);
        let runtimes = super::check::host().findings;
        if self.json {
            let row = |it: &Finding| json!({"name": it.name, "state": it.state, "detail": it.detail, "fix": it.fix});
            let checks: Vec<_> = findings.iter().map(row).collect();
            let tiers: Vec<_> = tiers.iter().map(row).collect();
            print_json(
                &json!({"version": 1, "ready": ready, "checks": checks, "tiers": tiers, "runtimes": runtimes}),
            )?;
        } else {
            findings.iter().map(line).try_for_each(print)?;
            runtimes.chunk_by(|a, b| a.file == b.file).map(runtime_line).try_for_each(print)?;
            print("\nTiers:")?;
            tiers.iter().map(line).try_for_each(print)?;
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

/// One container runtime. Bulkhead uses none, so this has no bearing on whether it is ready.
fn runtime_line(findings: &[bulkhead_check::Finding]) -> String {
    let worst = findings.iter().map(|it| it.status).max().unwrap_or(Status::Pass);
    let open = findings.iter().filter(|it| it.status == worst);
    let causes: Vec<_> = open.filter_map(|it| it.message.split(':').next()).collect();
    let (state, fix) = match worst {
        Status::Pass => ("current", String::new()),
        _ => {
            let state = if worst == Status::Unknown { "unknown" } else { "exposed" };
            (state, format!("\n{:23}fix: upgrade it; `bulkhead check --host` has the details", ""))
        }
    };
    format!(
        "{:14}{state:9}{}: {}{fix}",
        "containers",
        shown(&findings[0].subject),
        causes.join(", ")
    )
}
