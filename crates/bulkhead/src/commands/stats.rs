//! `bulkhead stats`.

use std::process::ExitCode;
use std::time::Duration;

use bulkhead_plan::Limits;
use bulkhead_plan::text::size;
use bulkhead_runtime::kept::Stats as Figures;
use clap::Args;
use serde_json::json;

use super::Action;
use crate::error::Error;
use crate::kept;
use crate::output::{print, print_json};
use crate::show::{row, word};
use crate::table::roughly;

/// Show what a sandbox uses, and its commands
#[derive(Args)]
pub struct Stats {
    /// The sandbox
    name: String,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Action for Stats {
    fn run(self) -> Result<ExitCode, Error> {
        let kept = kept::named(&self.name)?;
        let (limits, figures) = (kept.info()?.plan.limits, kept.stats()?);
        if self.json {
            let mut value = json!(figures);
            (value["version"], value["name"]) = (json!(1), json!(self.name));
            value["limits"] = json!({"memory_bytes": limits.memory, "disk_bytes": limits.disk, "pids": limits.pids});
            print_json(&value)?;
        } else {
            print(text(&figures, &limits))?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn text(figures: &Figures, limits: &Limits) -> String {
    let of = |used: String, limit: Option<String>| {
        limit.map_or(used.clone(), |it| format!("{used} of {it}"))
    };
    let uptime = (figures.uptime_ms > 0)
        .then(|| format!(", up {}", roughly(Duration::from_millis(figures.uptime_ms))));
    let mut rows = vec![
        row("state", &(word(figures.state) + &uptime.unwrap_or_default())),
        row("cpu", &format!("{:.2} s", figures.cpu_ms as f64 / 1000.0)),
        row("memory", &of(size(figures.memory_bytes), limits.memory.map(size))),
        row("processes", &of(figures.processes.to_string(), limits.pids.map(|it| it.to_string()))),
        row("disk", &of(size(figures.disk_bytes), limits.disk.map(size))),
        row(
            "network",
            &format!(
                "{} sent, {} received",
                size(figures.sent_bytes),
                size(figures.received_bytes)
            ),
        ),
    ];
    rows.extend(figures.jobs.iter().map(|job| {
        let state = job.exit.map_or("running".into(), |exit| format!("status {}", exit.code));
        row(&format!("job {}", job.id), &format!("{state}: {}", job.command))
    }));
    rows.join("\n")
}
