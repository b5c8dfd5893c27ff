//! A virtual machine's network is set up as a native sandbox's is. The agent stands where the
//! gateway would, and sends all that it gets over the wire.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::time::Duration;

use bulkhead_jail::net::Routed;
use bulkhead_plan::endpoint::Endpoint;
use bulkhead_plan::event::Kind as Traffic;
use bulkhead_plan::packet;
use rustix::net::{self, RecvFlags, SendFlags, SocketFlags};

use super::Wire;
use crate::protocol::{Orders, StreamId, Target, ToHost};
use crate::streams::{Kind, Streams, refuse};
use crate::waits::Waits;

/// A connection on loopback waits only for a server whose backlog is full.
const DIAL: Duration = Duration::from_millis(200);

pub struct Network {
    /// Those without a role are the granted Unix sockets, which come first.
    sources: Vec<(Option<Endpoint>, OwnedFd)>,
}

pub fn socket_path(index: usize) -> String {
    format!("/socket-{index}")
}

impl Network {
    pub fn new(orders: &Orders, routed: Routed) -> io::Result<Self> {
        let mut sources = Vec::new();
        for index in 0..orders.sockets.len() {
            let listener = UnixListener::bind(socket_path(index))?;
            listener.set_nonblocking(true)?;
            sources.push((None, listener.into()));
        }
        let endpoints = routed.configure(&orders.network).map_err(io::Error::other)?;
        sources.extend(endpoints.into_iter().map(|(role, socket)| (Some(role), socket)));
        Ok(Self { sources })
    }

    fn socket(&self, role: Endpoint) -> Option<&OwnedFd> {
        self.sources.iter().find(|(own, _)| *own == Some(role)).map(|(_, socket)| socket)
    }

    pub fn waits<'a, Name>(&'a self, waits: &mut Waits<'a, Name>, name: fn(usize) -> Name) {
        for (index, (role, socket)) in self.sources.iter().enumerate() {
            if *role != Some(Endpoint::DnsAnswers) {
                waits.input(name(index), socket.as_fd());
            }
        }
    }

    pub fn advance(&self, index: usize, streams: &mut Streams, wire: &mut Wire) -> io::Result<()> {
        let (role, socket) = &self.sources[index];
        match role {
            Some(Endpoint::Refusals) => self.pass_refusals(wire),
            Some(Endpoint::DnsQueries) => {
                let mut query = [0; 2048];
                let received = net::recvfrom(socket, &mut query, RecvFlags::DONTWAIT).ok();
                if let Some((length, _, Some(client))) = received {
                    wire.send_with(ToHost::Query(client.try_into()?), &query[..length]);
                }
            }
            _ => {
                let Ok(client) = net::accept_with(socket, SocketFlags::CLOEXEC) else {
                    return Ok(());
                };
                let target = match role {
                    Some(_) => Target::Tcp(net::getsockname(&client)?.try_into()?),
                    None => Target::Socket(index),
                };
                let id = streams.new_id();
                wire.send(ToHost::Dial(id, target));
                streams.add(id, client, Kind::Socket)?;
            }
        }
        Ok(())
    }

    pub fn pass_refusals(&self, wire: &mut Wire) {
        let Some(socket) = self.socket(Endpoint::Refusals) else { return };
        let mut message = [0; 1024];
        for _ in 0..256 {
            let Ok((length, _)) = net::recv(socket, &mut message, RecvFlags::DONTWAIT) else {
                return;
            };
            if let Some((kind, to)) = packet::refused(&message[..length]) {
                wire.send(ToHost::Refused { to, datagram: kind == Traffic::Datagram });
            }
        }
    }

    pub fn answer(&self, client: SocketAddr, answer: &[u8]) {
        if let (SocketAddr::V4(client), Some(socket)) = (client, self.socket(Endpoint::DnsAnswers))
        {
            _ = net::sendto(
                socket,
                &packet::dns_answer(client, answer),
                SendFlags::empty(),
                &client,
            );
        }
    }
}

/// Connects to a published port. A server that binds `localhost` may have taken either address.
pub fn dial(id: StreamId, port: u16, streams: &mut Streams, wire: &mut Wire) -> io::Result<()> {
    let localhost = [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()];
    let connect = |address| TcpStream::connect_timeout(&(address, port).into(), DIAL).ok();
    match localhost.into_iter().find_map(connect) {
        Some(socket) => streams.add(id, socket.into(), Kind::Socket)?,
        None => refuse(id, wire),
    }
    Ok(())
}
