//! The account of one connection: its place under the limit, and its events.

use std::cell::Cell;
use std::io;
use std::net::SocketAddr;
use std::ops::Range;
use std::rc::Rc;

use bulkhead_plan::event::{Decision, Event, Kind, Reason};
use bulkhead_plan::host::Host;

use crate::decide::Verdict;
use crate::limits;
use crate::shared::Shared;

pub struct Connection {
    pub shared: Rc<Shared>,
    number: u64,
    host: Option<Host>,
    port: u16,
    pub address: Cell<Option<SocketAddr>>,
    sent: Cell<u64>,
    received: Cell<u64>,
    error: Cell<Option<String>>,
    allowed: Cell<bool>,
    uploading: Cell<bool>,
}

impl Connection {
    /// Counts a new connection, or records that there is no room for it.
    pub fn open(shared: &Rc<Shared>, kind: Kind, host: Option<Host>, port: u16) -> Option<Self> {
        shared.accepted.update(|count| count + 1);
        shared.open.update(|count| count + 1);
        shared.uploading.update(|count| count + 1);
        let connection = Self {
            shared: shared.clone(),
            number: shared.accepted.get(),
            host,
            port,
            address: Cell::new(None),
            sent: Cell::new(0),
            received: Cell::new(0),
            error: Cell::new(None),
            allowed: Cell::new(false),
            uploading: Cell::new(true),
        };
        if shared.open.get() > limits::CONNECTIONS {
            connection.decide(kind, Decision::refuse(Reason::TooManyConnections, None));
            return None;
        }
        Some(connection)
    }

    /// Records a decision, and returns whether to go on: it allows, and it is on record.
    pub fn decide(&self, kind: Kind, decision: Decision) -> bool {
        self.decide_on(self.event(kind), decision)
    }

    /// The same, with an [`event`](Self::event) that says more.
    pub fn decide_on(&self, mut event: Event, decision: Decision) -> bool {
        let allowed = decision.allowed;
        event.decision = Some(decision);
        let go_on = self.shared.record(event).is_ok() && allowed;
        self.allowed.update(|before| before || go_on);
        go_on
    }

    /// Records a verdict, and returns what it allows.
    pub fn follow<T>(&self, kind: Kind, verdict: Verdict<T>) -> Option<T> {
        let (granted, decision) = match verdict {
            Ok((granted, decision)) => (Some(granted), decision),
            Err(decision) => (None, decision),
        };
        self.decide(kind, decision).then_some(granted).flatten()
    }

    /// The event for an HTTP request.
    pub fn request(&self, method: &str, target: &str) -> Event {
        let mut path = match target.split_once('?') {
            Some((path, query)) if !self.shared.plan().record_queries => {
                // An item without `=` may be all value.
                let names =
                    query.split('&').map(|item| item.find('=').map_or("", |at| &item[..=at]));
                format!("{path}?{}", names.collect::<Vec<_>>().join("&"))
            }
            _ => target.to_owned(),
        };
        path.truncate(path.floor_char_boundary(limits::RECORDED_PATH_BYTES));
        let mut event = self.event(Kind::Request);
        event.method = Some(method.chars().take(32).collect());
        event.path = Some(path);
        event
    }

    /// Accounts for bytes that were relayed, and returns the direction's total before and after.
    pub fn count(&self, outbound: bool, bytes: usize) -> Range<u64> {
        let add = |total: u64| total.saturating_add(bytes as u64);
        let total = if outbound { &self.sent } else { &self.received };
        if outbound {
            self.shared.sent.update(add);
        }
        total.replace(add(total.get()))..total.get()
    }

    /// Notes that all that the sandbox sent has been passed on, so stopping need not wait.
    pub fn upload_done(&self) {
        if self.uploading.replace(false) {
            self.shared.uploading.update(|count| count - 1);
            if self.shared.uploading.get() == 0 {
                self.shared.uploads_done.notify_waiters();
            }
        }
    }

    /// Ends the connection with the outcome of serving it.
    pub fn close(&self, outcome: io::Result<()>) {
        self.upload_done();
        self.error.set(outcome.err().map(|error| error.to_string()));
    }

    pub fn event(&self, kind: Kind) -> Event {
        let mut event = Event::new(kind);
        event.connection = Some(self.number);
        event.host = self.host.clone();
        event.port = Some(self.port);
        event.address = self.address.get();
        event
    }
}

/// The last event comes from here so that it is also recorded when stopping cuts a task short.
impl Drop for Connection {
    fn drop(&mut self) {
        let cut_off = self.uploading.get();
        self.upload_done();
        self.shared.open.update(|count| count - 1);
        if self.allowed.get() {
            let mut event = self.event(Kind::Close);
            event.sent = Some(self.sent.get());
            event.received = Some(self.received.get());
            event.error = self.error.take().or(cut_off.then(|| "the gateway stopped".into()));
            self.shared.note(event);
        }
    }
}

/// The outcome of a connection that was ended by a refusal, which has its own event.
pub fn refused() -> io::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, "refused")
}
