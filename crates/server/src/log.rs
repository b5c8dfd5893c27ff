//! The server's log: a line of JSON for each event, on standard error.

use std::io::{self, Write};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, SyncSender};
use std::thread;
use std::time::Duration;

use bulkhead_plan::text::ascii_json;
use serde_json::Value;

use crate::db::now_ms;

/// Lines that wait for a slow reader. Further ones are dropped, and counted in the next.
const QUEUE: usize = 8192;

enum Entry {
    Line(String),
    Flush(SyncSender<()>),
}

#[derive(Debug, Default)]
pub struct Log {
    queue: Option<SyncSender<Entry>>,
    dropped: AtomicU64,
}

impl Log {
    pub fn to_stderr() -> Self {
        let (queue, entries) = mpsc::sync_channel(QUEUE);
        let write = move || {
            for entry in entries {
                match entry {
                    Entry::Line(line) => _ = io::stderr().write_all(line.as_bytes()),
                    Entry::Flush(done) => _ = done.send(()),
                }
            }
        };
        let thread = thread::Builder::new().name("log".into()).spawn(write);
        Self { queue: thread.ok().map(|_| queue), dropped: AtomicU64::new(0) }
    }

    /// `fields` is an object.
    pub fn write(&self, event: &str, mut fields: Value) {
        let Some(queue) = &self.queue else { return };
        (fields["event"], fields["time_ms"]) = (event.into(), now_ms().into());
        let dropped = self.dropped.swap(0, Ordering::Relaxed);
        if dropped > 0 {
            fields["dropped_lines"] = dropped.into();
        }
        if queue.try_send(Entry::Line(ascii_json(fields.to_string()) + "\n")).is_err() {
            self.dropped.fetch_add(dropped + 1, Ordering::Relaxed);
        }
    }

    pub fn flush(&self) {
        let (done, heard) = mpsc::sync_channel(1);
        if self.queue.as_ref().is_some_and(|queue| queue.try_send(Entry::Flush(done)).is_ok()) {
            _ = heard.recv_timeout(Duration::from_secs(1));
        }
    }
}
