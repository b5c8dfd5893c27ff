//! `check`, `harden`, `export` and `probe`, against the programs that consume their formats.

mod cluster;
mod compose;
mod export;
mod formats;
mod harden;
mod host;
mod input;
mod kubernetes;
mod probe;
mod rules;
#[path = "../support/mod.rs"]
mod support;

use serde_json::Value;
use support::{Host, Ran, installed};

/// One file of each format, in `files/`.
const SAMPLES: [&str; 7] = [
    "compose.yaml",
    "manifests.yaml",
    "config.json",
    "inspect.json",
    "dev/.devcontainer/devcontainer.json",
    "dev/.devcontainer/Dockerfile",
    "run.txt",
];

/// A caller whose project holds a copy of `files/`.
fn with_samples() -> Host {
    let host = Host::new();
    let files = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/containers/files/.");
    Ran::of(host.command("cp").args(["-r", files, "."])).clean();
    host
}

fn run(host: &Host, words: &str) -> Ran {
    Ran::of(&mut host.bulkhead(words))
}

fn docker_compose(host: &Host, words: &str) -> Ran {
    Ran::of(host.command(installed("test-conda/bin/docker-compose")).args(words.split_whitespace()))
}

fn check(host: &Host, words: &str) -> Findings {
    Findings::of(&run(host, &format!("check --json {words}")))
}

fn check_text(name: &str, text: &str) -> Findings {
    let host = Host::new();
    host.write(name, text);
    check(&host, name)
}

#[derive(Debug, PartialEq)]
struct Findings(Vec<Value>);

impl Findings {
    #[track_caller]
    fn of(ran: &Ran) -> Self {
        assert!(matches!(ran.code, 0 | 1) && !ran.stdout.is_empty(), "{ran:?}");
        let report: Value = serde_json::from_str(&ran.stdout).unwrap();
        Self(report["findings"].as_array().unwrap().clone())
    }

    /// The worst finding of a rule, among the subjects that end with `subject`.
    #[track_caller]
    fn worst(&self, subject: &str, rule: &str) -> &Value {
        let rank = |own: &&Value| {
            ["pass", "unknown", "warn", "fail"].iter().position(|it| own["status"] == *it)
        };
        let own = self.0.iter().filter(|own| {
            own["rule"] == rule && own["subject"].as_str().unwrap().ends_with(subject)
        });
        own.max_by_key(rank).unwrap_or_else(|| panic!("no {rule} for {subject:?} in {self:#?}"))
    }

    /// `expected` is a list of `rule=status`.
    #[track_caller]
    fn expect(&self, subject: &str, expected: &str) -> &Self {
        for (rule, status) in expected.split_whitespace().map(|pair| pair.split_once('=').unwrap())
        {
            let found = self.worst(subject, rule);
            assert_eq!(found["status"], status, "{found:#}");
        }
        self
    }

    fn failed(&self) -> Vec<&str> {
        let counted =
            self.0.iter().filter(|own| own["status"] == "fail" && own["waived"].is_null());
        counted.map(|own| own["rule"].as_str().unwrap()).collect()
    }

    /// What was found, whatever its place and order.
    fn verdicts(&self) -> Vec<String> {
        let line = |own: &Value| {
            ["subject", "rule", "status", "message"].map(|key| own[key].to_string()).join(" ")
        };
        let mut lines: Vec<_> = self.0.iter().map(line).collect();
        lines.sort();
        lines
    }
}
