//! Writes a sandbox's life to its audit log, and sums up its denials.

use std::ffi::OsString;
use std::io;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use bulkhead_audit::{Log, Store, describe};
use bulkhead_gateway::{Denials, Sink};
use bulkhead_plan::Plan;
use bulkhead_plan::event::Event;
use bulkhead_plan::report::Report;
use bulkhead_plan::text::Printable;
use serde_json::{Value, json};

use crate::Home;
use crate::error::{Error, Result, Step};
use crate::kept::Traffic;

/// Characters of a command line that are recorded.
const MAX_COMMAND: usize = 8192;
/// A log this large may take the store past its limit well before the next hourly pruning.
const LARGE_LOG: u64 = 8 << 20;

#[derive(Debug)]
pub struct Audit {
    /// Absent only for a sandbox that can reach nothing.
    log: Option<(Store, Log)>,
    pub denials: Denials,
    failure: OnceLock<String>,
    /// For a sandbox whose files outlast it.
    pub traffic: OnceLock<Arc<Traffic>>,
}

impl Audit {
    /// Without a log, a plan that grants any traffic is refused, and another gets a note.
    pub fn begin(plan: &Plan, home: Option<&Home>, report: &mut Report) -> Result<Self> {
        let start = json!({
            "kind": "start",
            "name": report.name,
            "bulkhead": env!("CARGO_PKG_VERSION"),
            "layers": report.layers,
            "plan": describe(plan),
        });
        let log = open(home, &report.name, &start).map_err(|cause| {
            format!(
                "cannot write the audit log: {}; set BULKHEAD_HOME to a writable folder",
                Printable(&cause)
            )
        });
        match &log {
            Err(problem) if plan.network.reaches_out() || !plan.network.publish.is_empty() => {
                return Err(Error::Refused(problem.clone()));
            }
            Err(problem) => report.notes.push(problem.clone()),
            Ok((store, _)) => _ = store.prune_when_due(),
        }
        let (denials, failure, traffic) = Default::default();
        Ok(Self { log: log.ok(), denials, failure, traffic })
    }

    pub fn path(&self) -> Option<&Path> {
        self.log.as_ref().map(|(_, log)| log.path())
    }

    /// Records something that must not happen unrecorded.
    pub fn require(&self, record: &Value) -> Result<()> {
        self.log.as_ref().map_or(Ok(()), |(_, log)| log.note(record).step("write the audit log"))
    }

    pub fn command(&self, argv: &[OsString]) -> Result<()> {
        let Some((_, log)) = &self.log else { return Ok(()) };
        let mut room = MAX_COMMAND;
        let words = argv.iter().map_while(|word| {
            let word: String = word.to_string_lossy().chars().take(room.checked_sub(1)?).collect();
            room = room.saturating_sub(word.len() + 1);
            Some(word)
        });
        let argv: Vec<_> = words.collect();
        log.note(&json!({"kind": "command", "argv": argv, "cut": room == 0}))
            .step("write the audit log")
    }

    /// Records something that has happened whether or not it can be recorded.
    pub fn note(&self, record: &Value) {
        _ = self.log.as_ref().map(|(_, log)| log.note(record));
    }

    /// Completes the report, and closes the log with it.
    pub fn end(&self, report: &mut Report) {
        report.denied = self.denials.summary();
        if let Some(cause) = self.failure.get() {
            report.notes.push(format!(
                "traffic was refused, as the audit log could not be written: {cause}"
            ));
        }
        let Some((store, log)) = &self.log else { return };
        let review: Vec<_> =
            report.review.iter().take(1000).map(|it| it.to_string_lossy()).collect();
        let exit =
            json!({"kind": "exit", "exit": report.exit, "usage": report.usage, "review": review});
        match log.close(&exit) {
            Ok(LARGE_LOG..) => _ = store.prune(),
            Ok(_) => {}
            Err(cause) => report.notes.push(format!("cannot close the audit log: {cause}")),
        }
    }
}

impl Drop for Audit {
    /// A sandbox that failed or was dropped has no report, but did not crash.
    fn drop(&mut self) {
        if let Some((_, log)) = self.log.as_ref().filter(|_| !std::thread::panicking()) {
            _ = log.close(&json!({"kind": "exit"}));
        }
    }
}

impl Sink for Audit {
    fn record(&self, event: Event) -> io::Result<()> {
        if let Some(traffic) = self.traffic.get() {
            traffic.hear(&event);
        }
        let written = match &self.log {
            Some((_, log)) => {
                log.event(&event).inspect_err(|cause| _ = self.failure.set(cause.to_string()))
            }
            None => Ok(()),
        };
        self.denials.record(event).and(written)
    }
}

fn open(home: Option<&Home>, name: &str, start: &Value) -> Result<(Store, Log), String> {
    let home = home.ok_or("there is no home folder")?;
    let store = home.audit();
    let log = store.create(name).and_then(|log| log.note(start).map(|()| log));
    log.map(|log| (store, log)).map_err(|cause| format!("{}: {cause}", home.path().display()))
}
