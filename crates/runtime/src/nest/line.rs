//! The line from a helper to the supervisor that started it. No sandbox holds either end.
//!
//! What a tree of sandboxes shares is kept at its top: each supervisor passes a request on to the
//! one above it.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use bulkhead_plan::event::Reason;
use bulkhead_plan::sync::lock;
use bulkhead_vault::{Lease, Lender};
use rustix::event::PollFlags;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::MAX_AGENTS;
use crate::attach::wait;
use crate::audit::Audit;
use crate::error::{Error, Result};
use crate::kept::Peer;

/// What a sandbox must know of those above it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Lineage {
    /// How many there are.
    pub depth: u32,
    /// The host paths that they can change.
    pub writable: Vec<PathBuf>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// A record for the parent's audit log.
    Note(Value),
    /// A place for one sub-agent. A line that closes gives up those that it has.
    Claim,
    Release,
    /// The use of a secret, and whether that costs a request.
    Secret(String, bool),
}

#[derive(Debug, Serialize, Deserialize)]
enum Refusal {
    Said(String),
    Secret(Reason),
}

pub fn lost() -> Error {
    let text =
        "the parent's supervisor has ended, or is of another version; `bulkhead stop` ends it";
    Error::Refused(text.into())
}

/// The helper's end.
#[derive(Debug)]
pub struct Above {
    pub lineage: Lineage,
    line: Peer,
    turn: Mutex<()>,
}

impl Above {
    /// Takes it from standard error, where what the helper starts would inherit it.
    pub fn take(lineage: Lineage) -> io::Result<Self> {
        let line = Peer::new(io::stderr().as_fd().try_clone_to_owned()?);
        rustix::stdio::dup2_stderr(File::options().write(true).open("/dev/null")?)?;
        Ok(Self { lineage, line, turn: Mutex::new(()) })
    }

    pub fn ask(&self, request: &Request) -> Result<()> {
        match self.exchange(request) {
            Ok(Ok(())) => Ok(()),
            Ok(Err(Refusal::Said(why))) => Err(Error::Refused(why)),
            _ => Err(lost()),
        }
    }

    pub fn has_gone(&self, patience: Duration) -> bool {
        let closed = Some((self.line.as_fd(), PollFlags::RDHUP));
        wait([closed].into_iter(), Some(patience)).map_or(true, |ready| ready[0])
    }

    fn exchange(&self, request: &Request) -> io::Result<Result<(), Refusal>> {
        let _turn = lock(&self.turn);
        self.line.send(request, &[])?;
        self.line.receive().map(|(answer, _)| answer)
    }
}

impl Lender for Above {
    fn admit(&self, secret: &str, spend: bool) -> Result<(), Reason> {
        match self.exchange(&Request::Secret(secret.into(), spend)) {
            Ok(Ok(())) => Ok(()),
            Ok(Err(Refusal::Secret(reason))) => Err(reason),
            _ => Err(Reason::Revoked),
        }
    }
}

/// What a supervisor answers its helpers from.
pub struct Ledger {
    /// The log closes when its last holder goes, which must be the sandbox.
    pub audit: Weak<Audit>,
    pub leases: Vec<Arc<Lease>>,
    /// The sub-agents beneath the sandbox, at all depths.
    pub agents: Arc<AtomicUsize>,
    pub above: Option<Arc<Above>>,
}

impl Ledger {
    /// Answers one helper until it has ended.
    pub fn serve(&self, line: UnixStream) {
        let (line, mut claimed) = (Peer::new(line), 0_usize);
        let said = |error: Error| Refusal::Said(error.to_string());
        while let Ok((request, _)) = line.receive() {
            let answer = match request {
                Request::Note(record) => self
                    .audit
                    .upgrade()
                    .ok_or_else(lost)
                    .and_then(|it| it.require(&record))
                    .map_err(said),
                Request::Claim => self.claim().map(|()| claimed += 1).map_err(said),
                Request::Release if claimed > 0 => {
                    claimed -= 1;
                    self.release();
                    Ok(())
                }
                Request::Release => Ok(()),
                Request::Secret(name, spend) => self.admit(&name, spend).map_err(Refusal::Secret),
            };
            _ = line.send(&answer, &[]);
        }
        (0..claimed).for_each(|_| self.release());
    }

    fn claim(&self) -> Result<()> {
        self.above.iter().try_for_each(|above| above.ask(&Request::Claim))?;
        let one_more = |count| (count < MAX_AGENTS || self.above.is_some()).then_some(count + 1);
        self.agents.try_update(SeqCst, SeqCst, one_more).map(drop).map_err(|_| {
            Error::Refused(format!(
                "an agent may have {MAX_AGENTS} sub-agents at once, with theirs; wait for one"
            ))
        })
    }

    fn release(&self) {
        self.agents.fetch_sub(1, SeqCst);
        self.above.iter().for_each(|above| _ = above.ask(&Request::Release));
    }

    fn admit(&self, secret: &str, spend: bool) -> Result<(), Reason> {
        let lease =
            self.leases.iter().find(|it| it.secret().name == secret).ok_or(Reason::Revoked)?;
        lease.refresh();
        if spend { lease.spend().map(drop) } else { lease.check() }
    }
}
