//! Serves the connections that a sandbox opens.

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::rc::Rc;

use bulkhead_plan::endpoint::RESOLVER;
use bulkhead_plan::event::{Decision, Kind, Reason};
use bulkhead_plan::host::Host;
use rustix::io::Errno;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use tokio::task::spawn_local;

use crate::connection::{Connection, refused};
use crate::decide::{Grant, Verdict};
use crate::link::Link;
use crate::relay::Relay;
use crate::shared::Shared;
use crate::stream::Stream;
use crate::{blocked, dial, dns, http, inspect, proxy, tls};

/// What the sandbox means by an address, and whether it may connect there.
pub fn judge(shared: &Shared, dialled: SocketAddr) -> (Host, Verdict<Grant>) {
    match shared.names.borrow().host(dialled.ip()) {
        Ok(host) => {
            let verdict = shared.rules().connect(&host, dialled.port());
            (host, verdict)
        }
        Err(host) => (host, Err(Decision::refuse(Reason::NoSuchAddress, None))),
    }
}

/// Takes a connection that was meant for `dialled`, outside the sandbox.
pub fn accept(shared: &Rc<Shared>, inside: Stream, dialled: SocketAddr) -> Option<()> {
    let port = dialled.port();
    if dialled == SocketAddr::from((RESOLVER, 53)) {
        let resolver = Host::Address(dialled.ip());
        let connection = Connection::open(shared, Kind::Connect, Some(resolver), port)?;
        spawn_local(async move {
            let outcome = dns::serve_stream(&connection.shared, &inside).await;
            connection.close(outcome);
        });
        return Some(());
    }
    let (host, verdict) = judge(shared, dialled);
    let unlisted = verdict.as_ref().is_err_and(|refusal| refusal.reason == Reason::NotAllowed);
    let connection = Connection::open(shared, Kind::Connect, Some(host.clone()), port)?;
    if unlisted && shared.asker.is_some() && shared.rules().would_ask(&host, port) {
        spawn_local(ask_first(connection, host, port, inside));
    } else {
        follow(connection, host, port, verdict, inside)?;
    }
    Some(())
}

/// Records a verdict, and starts to carry the connection or to explain its refusal.
fn follow(
    connection: Connection,
    host: Host,
    port: u16,
    verdict: Verdict<Grant>,
    inside: Stream,
) -> Option<()> {
    let refusal = verdict.as_ref().err().filter(|it| blocked::applies(&connection.shared, it));
    let refusal = refusal.cloned();
    match connection.follow(Kind::Connect, verdict) {
        Some(grant) => spawn_local(carry(connection, grant, inside)),
        None => spawn_local(blocked::serve(connection, host, port, refusal?, inside)),
    };
    Some(())
}

/// Takes a connection to a loopback port that stands for the host's.
pub fn accept_host_port(shared: &Rc<Shared>, inside: Stream, dialled: SocketAddr) -> Option<()> {
    let host = Host::Address(dialled.ip());
    let connection = Connection::open(shared, Kind::Connect, Some(host), dialled.port())?;
    let verdict = shared.rules().host_port(dialled);
    let grant = connection.follow(Kind::Connect, verdict)?;
    spawn_local(carry(connection, grant, inside));
    Some(())
}

/// Takes one connection that a tier has made for the sandbox.
pub fn take_over(shared: &Rc<Shared>, from: BorrowedFd<'_>) -> Result<(), Errno> {
    let (mut text, mut space) =
        ([0; 64], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let length =
        recvmsg(from, &mut [IoSliceMut::new(&mut text)], &mut control, RecvFlags::CMSG_CLOEXEC)?
            .bytes;
    let dialled = str::from_utf8(&text[..length]).ok().and_then(|it| it.parse::<SocketAddr>().ok());
    if let Some(RecvAncillaryMessage::ScmRights(mut fds)) = control.drain().next()
        && let Some((inside, dialled)) = fds.next().and_then(|it| Stream::new(it).ok()).zip(dialled)
    {
        let take = if dialled.ip().is_loopback() { accept_host_port } else { accept };
        take(shared, inside, dialled);
    }
    Ok(())
}

async fn ask_first(connection: Connection, host: Host, port: u16, inside: Stream) -> Option<()> {
    let shared = connection.shared.clone();
    let verdict = shared.asker.as_ref()?.decide(&shared, &host, port).await;
    follow(connection, host, port, verdict, inside)
}

/// Serves a connection for as long as the rules uphold its grant.
pub async fn carry(connection: Connection, grant: Grant, inside: Stream) {
    let (connection, inside) = (Rc::new(connection), Rc::new(inside));
    let outcome = tokio::select! {
        biased;
        decision = withdrawn(&connection, &grant) => {
            connection.decide(Kind::Connect, decision);
            inside.abort();
            Err(refused())
        }
        outcome = serve(&connection, &grant, &inside) => outcome,
    };
    connection.close(outcome);
}

async fn withdrawn(connection: &Connection, grant: &Grant) -> Decision {
    loop {
        let changed = connection.shared.control.changed();
        if let Err(decision) = connection.shared.rules().uphold(grant, connection.address.get()) {
            return decision;
        }
        changed.await;
    }
}

/// One address can serve many sites, so on the web's ports the name inside must match too.
async fn serve(connection: &Rc<Connection>, grant: &Grant, inside: &Rc<Stream>) -> io::Result<()> {
    if inspect::applies(&connection.shared, grant) {
        return Box::pin(inspect::serve(connection, grant, inside)).await;
    }
    let pending = match (grant.host(), grant.port()) {
        (Host::Name(_), 80) => return Box::pin(http::serve(connection, grant, inside)).await,
        (Host::Name(_), 443) => Box::pin(tls::check(connection, grant.host(), inside)).await?,
        _ => Vec::new(),
    };
    if let Some(proxy) = connection.shared.setup.proxies.route(grant) {
        let mut inside = Link::inside(inside.clone());
        inside.pending.extend(pending);
        let tunnel = async { inside.relay(proxy::open(connection, grant, proxy).await?).await };
        return Box::pin(tunnel).await;
    }
    let outside = dial::granted(connection, grant).await?;
    Relay { connection, inside, outside: &outside }.raw(pending).await
}
