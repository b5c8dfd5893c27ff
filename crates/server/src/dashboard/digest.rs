//! Sums up audit logs. A page asks every few seconds, so each record is read only once.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bulkhead_audit::{Entry, Reader, Store};
use bulkhead_gateway::{Denials, Sink};
use bulkhead_plan::event::Event;
use serde::Deserialize;
use serde_json::Value;

use crate::manager::lock;

/// What one call reads. A longer log is caught up with by the next calls.
const BYTES_A_CALL: u64 = 16 << 20;
const MAX_CHILDREN: usize = 100;
const KEPT_FOR: Duration = Duration::from_mins(10);

/// What the logs of one name have told so far.
#[derive(Debug, Default)]
pub struct Digest {
    /// How far each log was read, by its id.
    pub logs: BTreeMap<String, u64>,
    pub denials: Denials,
    /// How often each tool was refused, and the last reason if one was given.
    pub tools: BTreeMap<String, (u64, String)>,
    /// The allow rules that were added while it ran.
    pub allowed: BTreeSet<String>,
    /// The names of the last sandboxes that it has asked for.
    pub children: VecDeque<String>,
    pub plan: Value,
    /// Of its first command.
    pub argv: Vec<String>,
    pub end: Value,
}

impl Digest {
    fn take(&mut self, mut record: Value) {
        let text = |name: &str| record[name].as_str().unwrap_or_default().to_owned();
        let refused = record["decision"]["allowed"] == false;
        match &*text("kind") {
            "start" => self.plan = record["plan"].take(),
            "exit" => self.end = record,
            "command" if self.argv.is_empty() => {
                self.argv = Vec::deserialize(&record["argv"]).unwrap_or_default();
            }
            "nested" => {
                self.children.drain(..self.children.len().saturating_sub(MAX_CHILDREN - 1));
                self.children.push_back(text("name"));
            }
            "change" => {
                let change = text("change");
                self.allowed.extend(change.strip_prefix("allow ").map(String::from));
                self.allowed.retain(|rule| change.strip_prefix("remove allow ") != Some(rule));
            }
            "tool" if refused => {
                let tally = self.tools.entry(text("tool")).or_default();
                *tally = (tally.0 + 1, text("error"));
            }
            _ if refused => _ = Event::deserialize(&record).map(|it| self.denials.record(it)),
            _ => {}
        }
    }

    fn catch_up(&mut self, log: &Entry, budget: &mut u64) -> io::Result<()> {
        let start = *self.logs.entry(log.id.clone()).or_default();
        if *budget == 0 || log.path.metadata()?.len() <= start {
            return Ok(());
        }
        let mut reader = Reader::resume(&log.path, start)?;
        // A damaged line is passed over. Finding those is `audit verify`'s job.
        while let Ok(Some((line, record))) = reader.record() {
            self.take(record);
            *budget = budget.saturating_sub(line.len() as u64);
            if *budget == 0 {
                break;
            }
        }
        self.logs.insert(log.id.clone(), reader.position()?);
        Ok(())
    }
}

type Shared = Arc<Mutex<Digest>>;

#[derive(Clone, Debug, Default)]
pub struct Digests(Arc<Mutex<HashMap<String, (Shared, Instant)>>>);

/// The logs as of one call.
#[derive(Debug)]
pub struct Survey {
    digests: Digests,
    logs: HashMap<String, Vec<Entry>>,
    budget: u64,
}

impl Digests {
    pub fn survey(self, store: &Store) -> io::Result<Survey> {
        lock(&self.0).retain(|_, (_, used)| used.elapsed() < KEPT_FOR);
        let mut logs = HashMap::<_, Vec<_>>::new();
        for log in store.list()? {
            logs.entry(log.name.clone()).or_default().push(log);
        }
        Ok(Survey { digests: self, logs, budget: BYTES_A_CALL })
    }
}

impl Survey {
    pub fn look<T>(&mut self, name: &str, look: impl FnOnce(&Digest) -> T) -> T {
        let shared = {
            let mut all = lock(&self.digests.0);
            let shared = all.remove(name).map(|(it, _)| it).unwrap_or_default();
            all.insert(name.into(), (shared.clone(), Instant::now()));
            shared
        };
        let mut digest = lock(&shared);
        for log in self.logs.get(name).into_iter().flatten() {
            // It may have been pruned since it was listed.
            _ = digest.catch_up(log, &mut self.budget);
        }
        look(&digest)
    }

    pub fn is_running(&self, name: &str) -> bool {
        self.logs.get(name).and_then(|logs| logs.last()).is_some_and(Entry::is_running)
    }
}
