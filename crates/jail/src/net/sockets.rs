//! Opens the sockets that the gateway serves. A socket stays in the namespace where it was made,
//! whoever holds it.

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::Duration;

use bulkhead_sys::net::set_transparent;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, ipproto, sockopt};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const BACKLOG: i32 = 1024;

pub fn kernel_has_ipv6() -> bool {
    net::socket_with(AddressFamily::INET6, SocketType::DGRAM, FLAGS, None).is_ok()
}

/// Whether a socket could not be opened because IPv6 is absent or switched off.
pub fn means_no_ipv6(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::AFNOSUPPORT | Errno::ADDRNOTAVAIL))
}

pub fn egress(address: SocketAddr) -> io::Result<OwnedFd> {
    let socket = open(address, SocketType::STREAM)?;
    set_transparent(&socket, address.is_ipv6())?;
    listen(socket, address)
}

pub fn host_port(address: SocketAddr) -> io::Result<OwnedFd> {
    listen(open(address, SocketType::STREAM)?, address)
}

pub fn dns_queries(address: SocketAddr) -> io::Result<OwnedFd> {
    let socket = open(address, SocketType::DGRAM)?;
    set_transparent(&socket, address.is_ipv6())?;
    net::bind(&socket, &address)?;
    Ok(socket)
}

pub fn dns_answers() -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::INET, SocketType::RAW, FLAGS, Some(ipproto::RAW))?)
}

fn open(address: SocketAddr, kind: SocketType) -> io::Result<OwnedFd> {
    let family = if address.is_ipv6() { AddressFamily::INET6 } else { AddressFamily::INET };
    Ok(net::socket_with(family, kind, FLAGS, None)?)
}

/// Accepted sockets inherit these options, which saves the gateway calls on each connection.
fn listen(socket: OwnedFd, address: SocketAddr) -> io::Result<OwnedFd> {
    // An accepted socket occupies the port that was dialled. This lets a server share it.
    sockopt::set_socket_reuseaddr(&socket, true)?;
    sockopt::set_tcp_nodelay(&socket, true)?;
    // The host's default may pace with timers, which only slows a hop that cannot be congested.
    // Every kernel has Reno, and a refusal costs nothing but speed.
    let _ = sockopt::set_tcp_congestion(&socket, "reno");
    // Probes tell a client that has gone from one that only stopped sending.
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, Duration::from_secs(75))?;
    net::bind(&socket, &address)?;
    net::listen(&socket, BACKLOG)?;
    Ok(socket)
}
