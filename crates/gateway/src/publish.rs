//! Published ports: connections from the host's loopback to the sandbox's.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::{Arc, Mutex};

use bulkhead_plan::Network;
use bulkhead_plan::endpoint::host_listeners;
use bulkhead_plan::event::{Decision, Kind, Reason};
use bulkhead_plan::sync::lock;
use rustix::io::{Errno, ioctl_fionbio};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use tokio::task::{spawn_blocking, spawn_local};
use tokio::time::timeout;

use crate::connection::Connection;
use crate::relay::Relay;
use crate::shared::Shared;
use crate::stream::Stream;
use crate::{Error, Inside, limits};

/// The way in, shared with the thread that waits for it.
pub type Door = Arc<Mutex<Box<dyn Inside>>>;

/// Binds each published port in both families. Returns each listener with its port inside.
pub fn bind(network: &Network) -> Result<Vec<(u16, OwnedFd)>, Error> {
    let mut listeners = Vec::new();
    for publish in &network.publish {
        let port = publish.host_port;
        // One connection would go round until it had used up all the others.
        if host_listeners(network).iter().any(|listener| listener.port() == port) {
            return Err(Error::Loop(port));
        }
        for ip in [IpAddr::from(Ipv4Addr::LOCALHOST), IpAddr::from(Ipv6Addr::LOCALHOST)] {
            let address = SocketAddr::new(ip, port);
            match listen(address) {
                Ok(listener) => listeners.push((publish.port, listener)),
                Err(Errno::AFNOSUPPORT | Errno::ADDRNOTAVAIL) if ip.is_ipv6() => {}
                Err(errno) => return Err(Error::Publish { address, source: errno.into() }),
            }
        }
    }
    Ok(listeners)
}

fn listen(address: SocketAddr) -> Result<OwnedFd, Errno> {
    let family = if address.is_ipv6() { AddressFamily::INET6 } else { AddressFamily::INET };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(family, SocketType::STREAM, flags, None)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    sockopt::set_tcp_nodelay(&socket, true)?;
    sockopt::set_socket_keepalive(&socket, true)?;
    net::bind(&socket, &address)?;
    net::listen(&socket, 1024)?;
    Ok(socket)
}

/// Takes a connection that arrived at `published` on the host, for `port` inside.
pub fn accept(
    shared: &Rc<Shared>,
    door: &Door,
    outside: Stream,
    published: SocketAddr,
    port: u16,
) -> Option<()> {
    let connection = Connection::open(shared, Kind::Publish, None, port)?;
    connection.address.set(Some(published));
    connection.decide(Kind::Publish, Decision::allow(Reason::Published, None)).then_some(())?;
    let door = door.clone();
    spawn_local(async move {
        let outcome = async {
            let inside = timeout(limits::DIAL, connect(&door, port)).await??;
            let relay = Relay { connection: &connection, inside: &inside, outside: &outside };
            relay.raw(Vec::new()).await
        };
        let outcome = outcome.await;
        connection.close(outcome);
    });
    Some(())
}

/// A server that binds `localhost` may have taken either address.
async fn connect(door: &Door, port: u16) -> io::Result<Stream> {
    match connect_to(door, (Ipv4Addr::LOCALHOST, port).into()).await {
        Ok(stream) => Ok(stream),
        Err(error) => connect_to(door, (Ipv6Addr::LOCALHOST, port).into()).await.or(Err(error)),
    }
}

async fn connect_to(door: &Door, address: SocketAddr) -> io::Result<Stream> {
    let door = door.clone();
    // Init shares the sandbox's CPU quota, and other traffic must not wait for it.
    let socket = spawn_blocking(move || lock(&door).tcp_socket(address.is_ipv6()));
    let socket = socket.await??;
    ioctl_fionbio(&socket, true)?;
    Stream::connect(socket, address).await
}
