//! Holds a connection to an unlisted destination until someone outside has answered.

use std::sync::Arc;
use std::thread;

use bulkhead_plan::event::{Decision, Reason};
use bulkhead_plan::host::{Host, HostRule};
use tokio::sync::{Mutex, oneshot};

use crate::Change;
use crate::decide::{Grant, Verdict};
use crate::shared::Shared;

/// Answers for destinations that no rule covers, under [`Unlisted::Ask`].
///
/// [`Unlisted::Ask`]: bulkhead_plan::network::Unlisted::Ask
pub trait Ask: Send + Sync {
    /// Decides one connection. It runs on a thread of its own, one question at a time, and may
    /// block while other traffic goes on. Stopping the gateway does not wait for it.
    fn ask(&self, host: &Host, port: u16) -> Answer;
}

/// What to do about an unlisted destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Answer {
    /// Let this connection through.
    Once,
    /// Add an allow rule for the host and port.
    Always,
    /// Refuse this connection, and ask again for the next.
    NotNow,
    /// Add a deny rule for the host and port.
    Never,
}

/// Whom to ask, and the queue of those who wait.
pub struct Asker {
    pub outside: Arc<dyn Ask>,
    turn: Mutex<()>,
}

impl Asker {
    pub fn new(outside: Arc<dyn Ask>) -> Self {
        Self { outside, turn: Mutex::new(()) }
    }

    pub async fn decide(&self, shared: &Shared, host: &Host, port: u16) -> Verdict<Grant> {
        let _turn = self.turn.lock().await;
        // The answer to an earlier question may have settled this one.
        if !shared.rules().would_ask(host, port) {
            return shared.rules().connect(host, port);
        }
        let (reply, answer) = oneshot::channel();
        let (outside, asked) = (self.outside.clone(), host.clone());
        // Without a thread the sender is dropped, which refuses.
        let _ = thread::Builder::new().spawn(move || reply.send(outside.ask(&asked, port)));
        let rule = HostRule::exactly(host, port);
        let change = match answer.await.unwrap_or(Answer::NotNow) {
            Answer::Once => return shared.rules().connect_once(host, port),
            Answer::NotNow => return Err(Decision::refuse(Reason::Answered, None)),
            Answer::Always => Change::Allow(rule),
            Answer::Never => Change::Deny(rule),
        };
        // A change that fails leaves the destination unlisted, and so refused.
        let _ = shared.control.apply(&change);
        shared.rules().connect(host, port)
    }
}
