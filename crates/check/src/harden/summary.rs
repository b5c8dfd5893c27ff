//! What `harden` did, and what it left.

use std::collections::HashMap;

use bulkhead_plan::text::Printable;
use serde_json::json;

use super::diff::{self, Secret};
use super::write::{self, Revision};
use crate::error::Error;
use crate::report::{Finding, Report, Status, printable};

/// What a fix may break, which only the owner can tell.
const CAVEATS: [(&str, &str); 8] = [
    (
        "non-root",
        "the image and the volumes must be usable by the new user; `--user` picks another",
    ),
    ("cap-drop", "an entry point that changes owners or switches user will now fail"),
    (
        "read-only-root",
        "any other folder that it writes to, such as its home, needs a volume or a tmpfs",
    ),
    ("seccomp", "debuggers and Chromium's own sandbox need calls that the profile refuses"),
    ("docker-socket", "it can no longer start containers; waive the rule if it must"),
    ("limits", "the amounts are guesses; `--memory`, `--cpus` and `--pids` set them"),
    ("privileged", "devices that it needs must now be named one by one"),
    ("host-namespaces", "it no longer sees the host's processes or shared memory"),
];

/// Changes that have been worked out and not yet written.
pub struct Hardening {
    revisions: Vec<Revision>,
    diff: String,
    fixed: Vec<Finding>,
    left: Vec<Finding>,
    notes: Vec<String>,
}

impl Hardening {
    pub(super) fn new(
        revisions: Vec<Revision>,
        secrets: Vec<Secret>,
        before: &Report,
        after: Report,
    ) -> Self {
        let (mut fixed, mut left, mut changed) = (Vec::new(), Vec::new(), Vec::new());
        // Both reports have the same containers and rules, in the same order.
        let same_rule = |a: &Finding, b: &Finding| a.rule == b.rule && a.subject == b.subject;
        for (old, new) in
            before.findings.chunk_by(same_rule).zip(after.findings.chunk_by(same_rule))
        {
            let worst = |findings: &[Finding]| findings.iter().map(|finding| finding.status).max();
            let improved = worst(new) < worst(old);
            changed.extend(improved.then_some(old[0].rule));
            fixed.extend(
                new.first().filter(|_| improved && worst(new) == Some(Status::Pass)).cloned(),
            );
            let runs = new[0].subject != "image";
            let is_open = |own: &&Finding| {
                own.waived.is_none()
                    && (own.status > Status::Unknown
                        || own.status == Status::Unknown
                            && (own.rule == "non-root"
                                || runs && matches!(own.rule, "egress" | "seccomp" | "limits")))
            };
            left.extend(new.iter().filter(is_open).cloned());
        }
        let caveats = CAVEATS.iter().filter(|(rule, _)| changed.contains(rule));
        let mut notes: Vec<_> = caveats.map(|(rule, caveat)| format!("{rule}: {caveat}")).collect();
        notes.extend(after.skipped.iter().map(ToString::to_string));
        let mut by_file = HashMap::<_, Vec<_>>::new();
        secrets
            .into_iter()
            .for_each(|secret| by_file.entry(secret.0.clone()).or_default().push(secret));
        let mut diff = String::new();
        for revision in &revisions {
            let (text, is_exact) = diff::unified(
                revision,
                by_file.get(&revision.after.name).map_or(&[], Vec::as_slice),
            );
            diff += &text;
            if !is_exact {
                notes.push(format!("the diff of {} hides a secret or a control character, so only `--write` can apply it", Printable(&revision.after.name)));
            }
        }
        Self { revisions, diff, fixed, left, notes }
    }

    /// A unified diff, safe to print. It is empty if there is nothing to change.
    pub fn diff(&self) -> &str {
        &self.diff
    }

    /// Replaces the files, each in one step.
    pub fn write(&self) -> Result<(), Error> {
        write::all(&self.revisions)
    }

    /// What was fixed, what was not and what to look out for, safe to print.
    pub fn to_text(&self, written: bool) -> String {
        let mut lines = vec![match (self.revisions.len(), written) {
            (0, _) => "nothing to change".into(),
            (1, true) => "wrote 1 file".into(),
            (count, true) => format!("wrote {count} files"),
            (_, false) => "nothing is written yet; `--write` applies this diff".into(),
        }];
        for group in self.fixed.chunk_by(|a, b| a.subject == b.subject) {
            let rules: Vec<_> = group.iter().map(|finding| finding.rule).collect();
            lines.push(format!("fixed  {}: {}", Printable(&group[0].subject), rules.join(", ")));
        }
        for Finding { rule, subject, file, line, message, fix, .. } in &self.left {
            let text = format!("{file}:{}: {subject}: {rule}: {message}", line.unwrap_or(1));
            lines.push(format!(
                "left   {}\n       to decide: {}",
                Printable(&text),
                fix.unwrap_or_default()
            ));
        }
        lines.extend(self.notes.iter().map(|note| format!("note   {note}")));
        lines.join("\n")
    }

    /// The same as JSON, with the diff.
    pub fn to_json(&self, written: bool) -> String {
        let files: Vec<_> = self.revisions.iter().map(|revision| &*revision.after.name).collect();
        printable(&json!({
            "version": 1, "written": written, "files": files, "diff": self.diff,
            "fixed": self.fixed, "findings": self.left, "notes": self.notes,
        }))
    }
}
