//! Helpers for this crate's unit tests.

use std::sync::{Arc, Mutex};

use bulkhead_plan::Network;
use bulkhead_plan::event::Event;
use proptest::test_runner::{Config, RngSeed};

use crate::shared::Shared;
use crate::{Control, Sink};

/// A network from rules that are separated by spaces. A deny rule starts with `!`.
pub fn network(rules: &str) -> Network {
    let mut network = Network::default();
    for rule in rules.split_whitespace() {
        match rule.strip_prefix('!') {
            Some(rule) => network.deny.push(rule.parse().unwrap()),
            None => network.allow.push(rule.parse().unwrap()),
        }
    }
    network
}

/// A sink that keeps everything.
#[derive(Default)]
pub struct Events(pub Mutex<Vec<Event>>);

impl Sink for Events {
    fn record(&self, event: Event) -> std::io::Result<()> {
        self.0.lock().unwrap().push(event);
        Ok(())
    }
}

pub fn shared(rules: &str) -> (Shared, Arc<Events>) {
    let events = Arc::new(Events::default());
    (Shared::new(Control::new(network(rules), events.clone()), Default::default(), None), events)
}

/// The same cases on every run.
pub fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
