//! Opens the outside half of a connection. No other code connects on the host's network for a
//! sandbox.

use std::future::poll_fn;
use std::io;
use std::task::Poll;
use std::time::Duration;

use bulkhead_plan::event::Kind;
use bulkhead_plan::host::{Host, HostRule};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use tokio::time::{sleep, timeout};

use crate::connection::{Connection, refused};
use crate::decide::{Approved, Grant, Source};
use crate::limits;
use crate::own_address::is_own;
use crate::stream::Stream;

/// Resolves a granted host, judges each address, and dials those same addresses.
pub async fn granted(connection: &Connection, grant: &Grant) -> io::Result<Stream> {
    let shared = &connection.shared;
    tighten_if_private(connection, grant, grant.host(), grant.port());
    let addresses = match grant.source() {
        Source::Loopback(approved) => return first_to_answer(connection, approved).await,
        Source::Known(address) => vec![address],
        // Boxed, or every connection's task would be as large as a lookup.
        Source::Lookup(name) => Box::pin(shared.resolver.lookup(name)).await?,
    };
    let mut approved = Vec::new();
    let mut first_refusal = None;
    for address in addresses {
        let destination = Some(grant.destination(address));
        let verdict = shared.rules().approve(grant, address, is_own);
        if let Err(decision) = &verdict {
            first_refusal.get_or_insert_with(|| (destination, decision.clone()));
        }
        connection.address.set(destination);
        approved.extend(match verdict {
            // The plan already says where a pin leads.
            Ok((pinned, _)) if grant.pin().is_some() => Some(pinned),
            verdict => connection.follow(Kind::Address, verdict),
        });
    }
    if let Some((destination, decision)) = first_refusal.filter(|_| approved.is_empty()) {
        connection.address.set(destination);
        connection.decide(Kind::Connect, decision);
        return Err(refused());
    }
    for address in approved.iter().map(|approved| approved.address()) {
        tighten_if_private(connection, grant, &Host::Address(address.ip()), address.port());
    }
    let stream = first_to_answer(connection, &approved).await?;
    // The rules may have changed during the dial, when the connection had no address to judge.
    let upheld = shared.rules().uphold(grant, connection.address.get());
    if let Err(decision) = upheld {
        connection.decide(Kind::Connect, decision);
        return Err(refused());
    }
    Ok(stream)
}

/// Does for a destination behind a proxy what can be done without resolving its name.
pub fn approve_for_proxy(connection: &Connection, grant: &Grant) -> io::Result<()> {
    if let Source::Known(address) = grant.source() {
        connection.address.set(Some(grant.destination(address)));
        let verdict = connection.shared.rules().approve(grant, address, is_own);
        let kind = if verdict.is_ok() { Kind::Address } else { Kind::Connect };
        connection.follow(kind, verdict).ok_or_else(refused)?;
    }
    tighten_if_private(connection, grant, grant.host(), grant.port());
    Ok(())
}

/// Connects to the caller's proxy.
pub async fn proxy(connection: &Connection, host: &Host, port: u16) -> io::Result<Stream> {
    let addresses = match host {
        Host::Address(address) => vec![*address],
        Host::Name(name) => Box::pin(connection.shared.resolver.lookup(name)).await?,
    };
    let approved: Vec<_> = addresses.into_iter().map(|ip| Approved::proxy(ip, port)).collect();
    let stream = first_to_answer(connection, &approved).await;
    // The rules are about destinations, and would find fault with the proxy's address.
    connection.address.set(None);
    stream
}

/// This comes before the dial, so other connections are closed before any private byte arrives.
fn tighten_if_private(connection: &Connection, grant: &Grant, host: &Host, port: u16) {
    let shared = &connection.shared;
    if shared.rules().tightened || !shared.rules().is_private(host, port) {
        return;
    }
    shared.control.update(|rules| {
        rules.tightened = true;
        // A name that leads to a private address is private too.
        rules.network.private.push(HostRule::exactly(grant.host(), grant.port()));
    });
    let mut event = connection.event(Kind::Change);
    event.change = Some("tighten".into());
    shared.note(event);
}

/// Tries the addresses in order. The next starts when one fails or has had its head start.
async fn first_to_answer(connection: &Connection, all: &[Approved]) -> io::Result<Stream> {
    let mut untried = all.iter().copied();
    let mut attempts = Vec::new();
    let mut failure = None;
    connection.address.set(None);
    loop {
        attempts.extend(untried.next().map(|next| (next, Box::pin(attempt(next)))));
        if attempts.is_empty() {
            return Err(failure.unwrap_or_else(|| io::Error::other("the name has no address")));
        }
        let first_done = poll_fn(|context| {
            for (index, (_, attempt)) in attempts.iter_mut().enumerate() {
                if let Poll::Ready(outcome) = attempt.as_mut().poll(context) {
                    return Poll::Ready((index, outcome));
                }
            }
            Poll::Pending
        });
        let (index, outcome) = tokio::select! {
            biased;
            done = first_done => done,
            () = sleep(limits::HEAD_START), if untried.len() > 0 => continue,
        };
        let (approved, _) = attempts.swap_remove(index);
        match outcome {
            Ok(stream) => {
                connection.address.set(Some(approved.address()));
                return Ok(stream);
            }
            Err(error) => failure = failure.or(Some(error)),
        }
    }
}

async fn attempt(approved: Approved) -> io::Result<Stream> {
    let address = approved.address();
    let family = if address.is_ipv6() { AddressFamily::INET6 } else { AddressFamily::INET };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(family, SocketType::STREAM, flags, None)?;
    if !address.ip().is_loopback() {
        // The client's own probes end at the gateway, and there is no idle timeout.
        sockopt::set_socket_keepalive(&socket, true)?;
        sockopt::set_tcp_keepidle(&socket, Duration::from_secs(75))?;
    }
    timeout(limits::DIAL, Stream::connect(socket, address)).await?
}
