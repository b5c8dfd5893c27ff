//! Starts and stops the gateway's thread.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use bulkhead_plan::Network;
use bulkhead_plan::endpoint::Endpoint;
use bulkhead_vault::Lease;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{AddressFamily, Shutdown, SocketFlags, SocketType, shutdown, socketpair};
use rustls::pki_types::CertificateDer;

use crate::serve::{self, Role};
use crate::setup::Setup;
use crate::shared::Shared;
use crate::{Ask, Caller, Control, Error, Inside, Sink, publish};

/// A gateway whose published ports are bound, and which has no sandbox yet.
pub struct Prepared {
    network: Network,
    published: Vec<(u16, OwnedFd)>,
    setup: Box<Setup>,
    ask: Option<Arc<dyn Ask>>,
    tightened: bool,
}

/// One sandbox's running gateway. Dropping it stops it, as [`Gateway::stop`] does.
#[derive(Debug)]
pub struct Gateway {
    /// Shut down to tell the thread to stop.
    stop: OwnedFd,
    thread: Option<JoinHandle<()>>,
    control: Control,
}

impl Gateway {
    /// Binds the published ports and fetches the secrets, so that what is missing is known before
    /// the sandbox starts. This starts no thread.
    ///
    /// With secrets, the process then holds their values: it is made undumpable, and a sandbox's
    /// init must not be a later fork of it.
    pub fn prepare(network: &Network, caller: Caller<'_>) -> Result<Prepared, Error> {
        let (published, setup) = (publish::bind(network)?, Setup::new(network, caller)?);
        let network = network.clone();
        Ok(Prepared { published, setup: setup.into(), network, ask: None, tightened: false })
    }

    /// A handle that changes the rules while the gateway runs.
    pub fn control(&self) -> Control {
        self.control.clone()
    }

    /// Stops the gateway, once the sandbox's processes are gone.
    ///
    /// Refusals that are still queued are recorded, and what the sandbox had already sent is
    /// delivered, for ten seconds at most. When this returns, the published ports are free.
    pub fn stop(self) {}
}

impl Drop for Gateway {
    fn drop(&mut self) {
        if shutdown(&self.stop, Shutdown::Both).is_ok() {
            // A panic on the thread has closed its sockets and printed its message.
            let _ = self.thread.take().map(JoinHandle::join);
        }
    }
}

impl std::fmt::Debug for Prepared {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Prepared").field("network", &self.network).finish_non_exhaustive()
    }
}

impl Prepared {
    /// The name and the handle of each secret, for the sandbox's environment.
    pub fn handles(&self) -> impl Iterator<Item = (&str, &str)> {
        self.setup.secrets.leases.iter().map(|lease| (&*lease.secret().name, lease.handle()))
    }

    /// The name of a secret whose value is in `text`, and is too long to be there by chance.
    pub fn secret_in(&self, text: &str) -> Option<&str> {
        self.leases().iter().find(|lease| lease.is_in(text)).map(|lease| &*lease.secret().name)
    }

    /// Its secrets, which may be kept after it has started.
    pub fn leases(&self) -> &[Arc<Lease>] {
        &self.setup.secrets.leases
    }

    /// Starts as if a private host had been reached, for a sandbox whose files have been there.
    #[must_use]
    pub fn tightened(self) -> Self {
        Self { tightened: true, ..self }
    }

    /// The certificate that the sandbox must trust, if any of its TLS is opened.
    pub fn authority(&self) -> Option<&CertificateDer<'static>> {
        self.setup.authority.as_ref().map(|authority| authority.certificate())
    }

    /// Sets who answers when the plan says to ask. With nobody, unlisted destinations are refused.
    #[must_use]
    pub fn asking(self, ask: Arc<dyn Ask>) -> Self {
        Self { ask: Some(ask), ..self }
    }

    /// Serves a sandbox's sockets, which must be non-blocking, on a new thread. The thread
    /// inherits the caller's signal mask.
    pub fn start(
        self,
        endpoints: Vec<(Endpoint, OwnedFd)>,
        inside: Box<dyn Inside>,
        sink: Arc<dyn Sink>,
    ) -> Result<Gateway, Error> {
        let Self { network, published, setup, ask, tightened } = self;
        let sockets = assign_roles(endpoints, published, inside);
        let control = Control::new(network, sink);
        control.update(|rules| rules.tightened = tightened);
        let served = control.clone();
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let (stop, stopped) = socketpair(AddressFamily::UNIX, SocketType::STREAM, flags, None)
            .map_err(|errno| Error::Start(errno.into()))?;
        let thread = thread::Builder::new().name("gateway".into()).spawn(move || {
            // Most sandboxes never use the network, and those never pay for a runtime.
            if wait_for_traffic(&sockets, &stopped) != Ok(false) {
                serve::run(Shared::new(served, *setup, ask), sockets, stopped);
            }
        });
        Ok(Gateway { stop, thread: Some(thread.map_err(Error::Start)?), control })
    }
}

fn assign_roles(
    mut endpoints: Vec<(Endpoint, OwnedFd)>,
    published: Vec<(u16, OwnedFd)>,
    inside: Box<dyn Inside>,
) -> Vec<(Role, OwnedFd)> {
    let answers = endpoints.iter().position(|(endpoint, _)| *endpoint == Endpoint::DnsAnswers);
    let mut answers = answers.map(|index| endpoints.swap_remove(index).1);
    let inner = endpoints.into_iter().filter_map(|(endpoint, socket)| {
        let role = match endpoint {
            Endpoint::Egress => Role::Egress,
            Endpoint::HostPort => Role::HostPort,
            Endpoint::DnsQueries => Role::Dns { answers: answers.take()? },
            Endpoint::Refusals => Role::Refusals,
            Endpoint::Handover => Role::Handover,
            _ => return None,
        };
        Some((role, socket))
    });
    let door = Arc::new(Mutex::new(inside));
    let published = published.into_iter();
    let outer = published.map(|(port, socket)| (Role::Publish(door.clone(), port), socket));
    inner.chain(outer).collect()
}

/// Sleeps until a socket has work or the gateway is stopped. Returns whether there is work.
fn wait_for_traffic(sockets: &[(Role, OwnedFd)], stop: &OwnedFd) -> Result<bool, Errno> {
    let all = [stop].into_iter().chain(sockets.iter().map(|(_, socket)| socket));
    let mut watched: Vec<_> = all.map(|socket| PollFd::new(socket, PollFlags::IN)).collect();
    retry_on_intr(|| poll(&mut watched, None))?;
    Ok(watched.iter().skip(1).any(|socket| !socket.revents().is_empty()))
}
