//! The report for people.

use bulkhead_plan::text::Printable;

use super::{Finding, Report, Status, Summary};

impl Report {
    /// Failures and warnings in full, and the other findings by name unless `all`. Safe to print.
    pub fn to_text(&self, all: bool) -> String {
        let mut text = String::new();
        // Two containers may have one name. The rules then start again.
        let order = |one: &Finding| crate::rules::ALL.iter().position(|rule| rule.id == one.rule);
        for group in self.findings.chunk_by(|a, b| a.subject == b.subject && order(a) <= order(b)) {
            let mut lines = vec![Printable(&group[0].subject).to_string()];
            let (mut full, brief): (Vec<_>, Vec<_>) = group.iter().partition(|finding| {
                all || finding.status > Status::Unknown || finding.waived.is_some()
            });
            full.sort_by_key(|finding| {
                std::cmp::Reverse((finding.waived.is_none(), finding.status))
            });
            lines.extend(full.into_iter().flat_map(in_full));
            lines.extend(
                [Status::Unknown, Status::Pass].map(|s| by_name(&brief, s)).into_iter().flatten(),
            );
            text.extend([&lines.join("\n"), "\n\n"]);
        }
        let Summary { pass, unknown, warn, fail, waived } = self.summary();
        let hint = if unknown > 0 && !all { "; --all gives every reason" } else { "" };
        text + &format!(
            "{fail} fail, {warn} warn, {unknown} unknown, {pass} pass, {waived} waived{hint}"
        )
    }
}

fn in_full(finding: &Finding) -> Vec<String> {
    let line = finding.line.map(|line| format!(":{line}")).unwrap_or_default();
    let place = if finding.file.is_empty() { line } else { format!("{}{line}: ", finding.file) };
    let (status, advice) = match &finding.waived {
        Some(reason) => ("waived", Some(format!("reason: {reason}"))),
        None => (finding.status.name(), finding.fix.map(|fix| format!("fix: {fix}"))),
    };
    let first = format!("  {status:8}{:19}{place}{}", finding.rule, finding.message);
    let lines = [first].into_iter().chain(advice.map(|advice| format!("{:29}{advice}", "")));
    let is_plain = |line: &str| line.bytes().all(|byte| (b' '..=b'~').contains(&byte));
    lines.map(|line| if is_plain(&line) { line } else { Printable(&line).to_string() }).collect()
}

fn by_name(findings: &[&Finding], status: Status) -> Option<String> {
    let with_status = findings.iter().filter(|finding| finding.status == status);
    let mut rules: Vec<_> = with_status.map(|finding| finding.rule).collect();
    rules.dedup();
    (!rules.is_empty()).then(|| format!("  {:8}{}", status.name(), rules.join(", ")))
}
