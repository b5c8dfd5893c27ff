//! The report as SARIF 2.1.0, which code scanning services read.

use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use super::{Finding, Report, Status};
use crate::error::Error;
use crate::rules;

#[derive(Serialize)]
struct Log<'a> {
    #[serde(rename = "$schema")]
    schema: &'static str,
    version: &'static str,
    runs: [Run<'a>; 1],
}

#[derive(Serialize)]
struct Run<'a> {
    tool: Value,
    invocations: [Value; 1],
    results: Vec<Outcome<'a>>,
}

/// Becomes a tree only while it is written, since there may be very many.
struct Outcome<'a>(&'a Finding);

impl Serialize for Outcome<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        result(self.0).serialize(out)
    }
}

impl Report {
    /// Every finding that did not pass, safe to print.
    pub fn to_sarif(&self) -> String {
        let rules = rules::ALL.map(|rule| {
            let description = format!("Passes when {}.", rule.passes_when);
            json!({"id": rule.id, "shortDescription": {"text": description}})
        });
        let open = self.findings.iter().filter(|finding| finding.status != Status::Pass);
        let errors = self.errors.iter().map(|error| notification(error, "error"));
        let skipped = self.skipped.iter().map(|error| notification(error, "warning"));
        let driver =
            json!({"name": "bulkhead", "version": env!("CARGO_PKG_VERSION"), "rules": rules});
        let invocation = json!({
            "executionSuccessful": self.errors.is_empty(),
            "toolExecutionNotifications": errors.chain(skipped).collect::<Value>(),
        });
        let run = Run {
            tool: json!({"driver": driver}),
            invocations: [invocation],
            results: open.map(Outcome).collect(),
        };
        let schema = "https://json.schemastore.org/sarif-2.1.0.json";
        super::json::printable(&Log { schema, version: "2.1.0", runs: [run] })
    }
}

fn result(finding: &Finding) -> Value {
    let (kind, level) = match finding.status {
        Status::Fail => ("fail", "error"),
        Status::Warn => ("fail", "warning"),
        Status::Unknown | Status::Pass => ("open", "none"),
    };
    let Finding { subject, message, fix, .. } = finding;
    let text = format!("{subject}: {message}. Fix: {}.", fix.unwrap_or_default());
    let waivers = finding.waived.iter();
    let waivers = waivers.map(|reason| json!({"kind": "external", "justification": reason}));
    json!({
        "ruleId": finding.rule,
        "kind": kind,
        "level": level,
        "message": {"text": plain(&text)},
        "locations": [location(&finding.file, finding.line)],
        "suppressions": waivers.collect::<Value>(),
    })
}

fn notification(error: &Error, level: &str) -> Value {
    let locations = [location(&error.file, error.line)];
    json!({"level": level, "message": {"text": plain(&error.message)}, "locations": locations})
}

/// In a message, brackets would make a link and braces a placeholder.
fn plain(text: &str) -> String {
    text.replace('\\', r"\\")
        .replace('[', r"\[")
        .replace(']', r"\]")
        .replace('{', "{{")
        .replace('}', "}}")
}

fn location(file: &str, line: Option<u32>) -> Value {
    let escape = |byte: u8| match byte {
        _ if byte.is_ascii_alphanumeric() || b"/-._~".contains(&byte) => char::from(byte).into(),
        _ => format!("%{byte:02X}"),
    };
    let scheme = if file.starts_with('/') { "file://" } else { "" };
    let uri = scheme.to_owned() + &file.bytes().map(escape).collect::<String>();
    let mut physical = json!({"artifactLocation": {"uri": uri}});
    if let Some(line) = line {
        physical["region"] = json!({"startLine": line});
    }
    json!({"physicalLocation": physical})
}
