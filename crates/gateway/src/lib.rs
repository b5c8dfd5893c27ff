//! A sandbox's only way to the network.
//!
//! A tier opens sockets inside the sandbox (see [`bulkhead_plan::endpoint`]) and the gateway serves
//! them from outside: it answers DNS with placeholder addresses, decides each connection, and
//! relays those that the plan allows. Where a secret or a request rule applies, it opens the TLS
//! and reads the requests. Every decision goes to a [`Sink`].
//!
//! The process must ignore `SIGPIPE`, as Rust programs do by default: `splice` cannot suppress it.

mod ask;
mod blocked;
mod classify;
mod client;
mod connection;
mod control;
mod decide;
mod denials;
mod dial;
mod dns;
mod egress;
#[cfg(test)]
mod egress_tests;
mod explain;
mod forward;
#[doc(hidden)]
pub mod fuzzing;
mod http;
mod inspect;
mod lifecycle;
mod limits;
mod link;
mod logins;
mod names;
mod own_address;
mod pace;
mod pipes;
mod proxy;
mod publish;
mod refusals;
mod relay;
mod resolve;
mod secrets;
mod serve;
mod setup;
mod shared;
mod stream;
#[cfg(test)]
mod testing;
mod tls;
mod verify;

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;

use bulkhead_plan::event::Event;

pub use ask::{Answer, Ask};
pub use client::{Client, Download};
pub use control::{Change, Control};
pub use denials::Denials;
pub use explain::{Explanation, explain};
pub use forward::ForwardProxy;
pub use lifecycle::{Gateway, Prepared};
pub use setup::Caller;

/// The gateway's way into a sandbox, for published ports.
pub trait Inside: Send {
    /// Makes an unconnected TCP socket in the sandbox's network namespace. It may block briefly.
    fn tcp_socket(&self, ipv6: bool) -> io::Result<OwnedFd>;
}

/// Takes the gateway's events.
pub trait Sink: Send + Sync {
    /// Takes one event. A decision arrives before it is acted on, and all traffic waits meanwhile.
    /// After an error, what the event would have allowed does not happen.
    fn record(&self, event: Event) -> io::Result<()>;
}

/// Why a gateway could not start, or could not be changed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A published port could not be bound on the host.
    #[error("cannot publish on {address}: {source}; choose another host port for --publish")]
    #[non_exhaustive]
    Publish {
        /// The address on the host.
        address: SocketAddr,
        /// The kernel's answer.
        source: io::Error,
    },
    /// A port is both published and granted as a host port.
    #[error("host port {0} is published, so it cannot also be granted to the sandbox")]
    Loop(u16),
    /// A secret has no value, or a login is missing.
    #[error(transparent)]
    Secret(#[from] bulkhead_vault::Error),
    /// The caller's proxy cannot be used.
    #[error("${variable} {problem}; correct it, or pass --proxy none")]
    #[non_exhaustive]
    Proxy {
        /// The variable that names it.
        variable: &'static str,
        /// What is wrong.
        problem: &'static str,
    },
    /// The gateway's thread could not start.
    #[error("cannot start the gateway: {0}")]
    Start(io::Error),
    /// A change to the rules is not possible.
    #[error("cannot {change}: {problem}")]
    #[non_exhaustive]
    Change {
        /// The change, in words.
        change: String,
        /// What is wrong with it.
        problem: &'static str,
    },
    /// A change that would widen the rules could not be recorded, and was not made.
    #[error("cannot record the change: {0}")]
    Record(io::Error),
}
