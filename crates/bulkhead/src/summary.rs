//! Tells the user what a run was denied, and what to review.

use std::path::PathBuf;

use bulkhead_plan::report::{Denied, Report};

use crate::output::shown;

/// Lines in each list on stderr. The report has them all.
const LISTED: usize = 8;

/// What was denied and what should be reviewed, one message each.
pub fn summarise(report: &Report) -> impl Iterator<Item = String> {
    list("denied on the network", &report.denied, denial)
        .into_iter()
        .chain(to_review(&report.review))
}

/// The message about changed files that the host runs.
pub fn to_review(files: &[PathBuf]) -> Option<String> {
    let here = || std::env::current_dir().unwrap_or_default();
    let file = |path: &PathBuf| shown(path.strip_prefix(here()).unwrap_or(path));
    let changed =
        "the sandbox changed files that programs on the host run by themselves; review them";
    list(changed, files, file)
}

fn denial(Denied { target, reason, flag, count, .. }: &Denied) -> String {
    let times = if *count > 1 { format!(", {count} times") } else { String::new() };
    let fix = flag.as_ref().map(|flag| format!("; to allow it, add {flag}")).unwrap_or_default();
    shown(format!("{target} ({reason}{times}){fix}"))
}

pub fn list<T>(title: &str, items: &[T], line: impl Fn(&T) -> String) -> Option<String> {
    let lines: Vec<_> = items.iter().take(LISTED).map(line).collect();
    match items.len() {
        0 => None,
        1 => Some(format!("{title}: {}", lines[0])),
        2..=LISTED => Some(format!("{title}:\n  {}", lines.join("\n  "))),
        all => Some(format!(
            "{title}:\n  {}\n  and {} more, which --report or --json lists",
            lines.join("\n  "),
            all - LISTED
        )),
    }
}
