//! The event loop: one task for each of the sandbox's sockets, and an orderly end.

use std::cell::Cell;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::time::Duration;

use bulkhead_plan::event::{Decision, Event, Kind, Reason};
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;
use rustix::net::{self, SocketFlags, sockopt};
use tokio::io::Interest;
use tokio::net::{UdpSocket, UnixStream};
use tokio::runtime::{Builder, LocalOptions};
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use crate::publish::{self, Door};
use crate::shared::Shared;
use crate::stream::{Stream, reset_on_close};
use crate::{dns, egress, forward, limits, refusals};

/// More than any socket's queue holds, so that draining ends even if the sandbox still runs.
const DRAINED_AT_MOST: usize = 16 * 1024;

/// What a socket is for.
pub enum Role {
    Egress,
    HostPort,
    /// Its clients name their destinations, as to an HTTP proxy.
    Forward,
    Dns {
        answers: OwnedFd,
    },
    Refusals,
    Handover,
    /// Leads to this port inside.
    Publish(Door, u16),
}

/// Serves until `stop` is readable. On failure the sockets close, which refuses everything.
pub fn run(shared: Shared, sockets: Vec<(Role, OwnedFd)>, stop: OwnedFd) {
    let shared = Rc::new(shared);
    let mut builder = Builder::new_current_thread();
    builder.enable_all().max_blocking_threads(limits::BLOCKING_THREADS);
    let outcome = builder.build_local(LocalOptions::default()).and_then(|runtime| {
        let outcome = runtime.block_on(serve(&shared, sockets, stop));
        // This drops every task, and does not wait for a request to an init that is gone.
        runtime.shutdown_background();
        outcome
    });
    if let Err(error) = outcome {
        let mut event = Event::new(Kind::Lost);
        event.error = Some(error.to_string());
        shared.note(event);
    }
}

async fn serve(
    shared: &Rc<Shared>,
    sockets: Vec<(Role, OwnedFd)>,
    stop: OwnedFd,
) -> io::Result<()> {
    let spare = Rc::new(Cell::new(spare_descriptor()));
    let mut services = Vec::new();
    for (role, socket) in sockets {
        if matches!(role, Role::Dns { .. } | Role::Refusals) {
            // Room for a burst. The kernel lowers this to what the host permits.
            sockopt::set_socket_recv_buffer_size(&socket, 1024 * 1024)?;
        }
        let socket = UdpSocket::from_std(socket.into())?;
        let service =
            Rc::new(Service { shared: shared.clone(), role, socket, spare: spare.clone() });
        services.push((spawn_local(service.clone().run()), service));
    }
    UnixStream::from_std(stop.into())?.readable().await?;

    // A command can connect, write and exit before its connection has been accepted.
    for (task, service) in &services {
        task.abort();
        if !matches!(service.role, Role::Publish(..)) {
            let _ = (0..DRAINED_AT_MOST).try_for_each(|_| service.step());
        }
    }
    let _ = timeout(limits::LINGER, finish_uploads(shared)).await;
    Ok(())
}

async fn finish_uploads(shared: &Shared) {
    while shared.uploading.get() > 0 {
        let before = shared.sent.get();
        let timed_out = timeout(limits::STALL, shared.uploads_done.notified()).await.is_err();
        if timed_out && shared.sent.get() == before {
            return;
        }
    }
}

/// Serves one socket.
struct Service {
    shared: Rc<Shared>,
    role: Role,
    /// A socket of any kind. Only its readiness is used, and `AsyncFd` would need `unsafe`.
    socket: UdpSocket,
    /// Given up when descriptors run out, so that a waiting connection can be refused.
    spare: Rc<Cell<Option<OwnedFd>>>,
}

impl Service {
    async fn run(self: Rc<Self>) {
        loop {
            let outcome = self.socket.async_io(Interest::READABLE, || Ok(self.step()?)).await;
            match (outcome, &self.role) {
                (Ok(()), Role::Dns { .. }) => self.shared.query_pace.step().await,
                (Ok(()), Role::Refusals) => self.shared.refusal_pace.step().await,
                (Ok(()), _) => {}
                // The host is short of something. Trying again at once would spin.
                (Err(_), _) => sleep(Duration::from_millis(50)).await,
            }
        }
    }

    /// Handles one waiting datagram or connection.
    fn step(&self) -> Result<(), Errno> {
        let (shared, socket) = (&self.shared, self.socket.as_fd());
        match &self.role {
            Role::Dns { answers } => dns::serve_datagram(shared, socket, answers),
            Role::Refusals => refusals::serve_datagram(shared, socket),
            Role::Handover => egress::take_over(shared, socket),
            Role::Egress => self.accept(|stream, at| egress::accept(shared, stream, at)),
            Role::Forward => self.accept(|stream, _| forward::accept(shared, stream)),
            Role::HostPort => {
                self.accept(|stream, at| egress::accept_host_port(shared, stream, at))
            }
            Role::Publish(door, port) => {
                self.accept(|stream, at| publish::accept(shared, door, stream, at, *port))
            }
        }
    }

    /// Hands one connection and its local address to `take`. One that is dropped is reset.
    fn accept(&self, take: impl FnOnce(Stream, SocketAddr) -> Option<()>) -> Result<(), Errno> {
        let accept =
            || net::accept_with(&self.socket, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK);
        let socket = match accept() {
            Err(Errno::CONNABORTED) => return Ok(()),
            Err(Errno::MFILE | Errno::NFILE) => {
                self.spare.set(None);
                let turned_away = accept().map(|socket| self.turn_away(&socket));
                self.spare.set(spare_descriptor());
                return turned_away;
            }
            other => other?,
        };
        let address = net::getsockname(&socket).and_then(SocketAddr::try_from);
        if let (Ok(stream), Ok(address)) = (Stream::new(socket), address) {
            take(stream, address);
        }
        Ok(())
    }

    fn turn_away(&self, socket: &OwnedFd) {
        reset_on_close(socket);
        let published = matches!(self.role, Role::Publish(..));
        let mut event = Event::new(if published { Kind::Publish } else { Kind::Connect });
        event.decision = Some(Decision::refuse(Reason::TooManyConnections, None));
        self.shared.note(event);
    }
}

fn spare_descriptor() -> Option<OwnedFd> {
    eventfd(0, EventfdFlags::CLOEXEC).ok()
}
