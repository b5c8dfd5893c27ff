//! Reads and changes the host rules of a sandbox that another process runs.
//!
//! Its supervisor listens on an abstract socket that is named after its audit log. That name lives
//! in the host's network namespace, out of any sandbox's reach, and goes when the supervisor does.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use bulkhead_audit::Entry;
pub use bulkhead_gateway::Change;
use bulkhead_gateway::Control;
use bulkhead_plan::host::HostRule;
use bulkhead_plan::text::Printable;
use rustix::net::sockopt::socket_peercred;
use rustix::process::geteuid;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, Step};

const MAX_BYTES: u64 = 4 << 20;
/// A supervisor relays nothing while it hears a request, and answers none while it is suspended.
const SERVER_PATIENCE: Duration = Duration::from_secs(1);
const CLIENT_PATIENCE: Duration = Duration::from_secs(10);

/// A running sandbox's host rules.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Rules {
    /// What it may dial.
    pub allow: Vec<HostRule>,
    /// The exceptions.
    pub deny: Vec<HostRule>,
}

/// Makes `changes` in order, up to the first that fails, in the sandbox that writes `log`.
pub fn change(log: &Entry, changes: &[Change]) -> Result<Rules> {
    let exchange = || {
        let stream = UnixStream::connect_addr(&address(log)?)?;
        admit(&stream, CLIENT_PATIENCE)?;
        send(&stream, &changes)?;
        receive::<Result<Rules, String>>(&stream)
    };
    let answer = exchange().map_err(|cause| match cause.kind() {
        io::ErrorKind::WouldBlock => io::Error::other("it does not answer; is it suspended?"),
        _ => cause,
    });
    let answer = answer.step_with(|| format!("reach the sandbox {}", Printable(&log.name)))?;
    answer.map_err(|problem| Error::Refused(Printable(&problem).to_string()))
}

pub(crate) fn apply(control: &Control, changes: &[Change]) -> Result<Rules> {
    changes.iter().try_for_each(|change| control.apply(change))?;
    let network = control.network();
    Ok(Rules { allow: network.allow, deny: network.deny })
}

/// The supervisor's end. It is readable when someone calls.
#[derive(Debug)]
pub(crate) struct Desk(UnixListener);

impl Desk {
    pub fn open(log: &Entry) -> Result<Self> {
        let listener = address(log).and_then(|address| UnixListener::bind_addr(&address));
        let listener =
            listener.and_then(|listener| listener.set_nonblocking(true).map(|()| listener));
        listener.map(Self).step("listen for changes to the rules")
    }

    /// Serves one caller, if there is one. Its mistakes are not the sandbox's concern.
    pub fn serve(&self, control: &Control) {
        _ = self.0.accept().and_then(|(stream, _)| {
            admit(&stream, SERVER_PATIENCE)?;
            let changes: Vec<Change> = receive(&stream)?;
            send(&stream, &apply(control, &changes).map_err(|error| error.to_string()))
        });
    }
}

impl AsFd for Desk {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn address(log: &Entry) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("bulkhead/rules/1/{}", log.id))
}

/// An abstract socket has no permissions, so each end checks that the other is the same user.
fn admit(stream: &UnixStream, patience: Duration) -> io::Result<()> {
    if socket_peercred(stream)?.uid != geteuid() {
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, "it is another user's"));
    }
    stream.set_read_timeout(Some(patience)).and(stream.set_write_timeout(Some(patience)))
}

fn send(mut stream: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    stream.write_all(&serde_json::to_vec(message)?)?;
    stream.shutdown(Shutdown::Write)
}

fn receive<T: DeserializeOwned>(stream: &UnixStream) -> io::Result<T> {
    let mut bytes = Vec::new();
    stream.take(MAX_BYTES).read_to_end(&mut bytes)?;
    Ok(serde_json::from_slice(&bytes)?)
}
