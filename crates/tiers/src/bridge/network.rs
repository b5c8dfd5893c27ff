//! A virtual machine has no network device. Its traffic comes over the wire, and is made again in
//! the jail's network, where the gateway takes it as it would a native command's.

use std::collections::VecDeque;
use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use bulkhead_jail::monitor::VIEW;
use bulkhead_plan::endpoint::RESOLVER;
use rustix::io::Errno;
use rustix::net::addr::SocketAddrArg;
use rustix::net::{
    AddressFamily, SendFlags, SocketAddrUnix, SocketFlags, SocketType, connect, send, socket_with,
};

use super::Wire;
use crate::protocol::{Orders, StreamId, Target, ToGuest};
use crate::streams::{Kind, Streams, refuse};
use crate::waits::Waits;
use crate::wire::broken;

const MAX_CONNECTIONS: usize = 2048;
/// Beyond these, the oldest goes unanswered, and is asked again.
const MAX_QUERIES: usize = 128;

#[derive(Default)]
pub struct Network {
    published: Vec<TcpListener>,
    sockets: Vec<PathBuf>,
    /// Each with the client in the guest that it is for.
    queries: VecDeque<(SocketAddr, UdpSocket)>,
}

#[derive(Clone, Copy)]
pub enum Event {
    Visitor(usize),
    Answer(SocketAddr),
}

impl Network {
    pub fn new(orders: &Orders) -> io::Result<Self> {
        let mut ports: Vec<_> = orders.network.publish.iter().map(|it| it.port).collect();
        ports.sort_unstable();
        ports.dedup();
        let listen = |port| {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))?;
            listener.set_nonblocking(true).map(|()| listener)
        };
        let shown = |at: &PathBuf| Path::new(VIEW).join(at.strip_prefix("/").unwrap_or(at));
        Ok(Self {
            published: ports.into_iter().map(listen).collect::<io::Result<_>>()?,
            sockets: orders.sockets.iter().map(shown).collect(),
            queries: VecDeque::new(),
        })
    }

    pub fn dial(
        &self,
        id: StreamId,
        target: Target,
        streams: &mut Streams,
        wire: &mut Wire,
    ) -> io::Result<()> {
        if id.is_multiple_of(2) || streams.get(id).is_some() {
            return Err(broken("a stream's number that is not its own to use"));
        }
        let socket = match target {
            _ if streams.sockets() >= MAX_CONNECTIONS => Err(Errno::MFILE),
            Target::Tcp(address) => open(SocketType::STREAM, &address),
            Target::Socket(index) => {
                let path = self.sockets.get(index).ok_or_else(|| broken("an unknown socket"))?;
                SocketAddrUnix::new(path).and_then(|address| open(SocketType::STREAM, &address))
            }
        };
        match socket {
            Ok(socket) => streams.add(id, socket, Kind::Socket)?,
            Err(_) => refuse(id, wire),
        }
        Ok(())
    }

    pub fn query(&mut self, client: SocketAddr, query: &[u8]) {
        let known = self.queries.iter().position(|(other, _)| *other == client);
        let socket = known.and_then(|at| self.queries.remove(at)).map(|(_, socket)| socket);
        let new =
            || open(SocketType::DGRAM, &SocketAddr::from((RESOLVER, 53))).ok().map(Into::into);
        let Some(socket) = socket.or_else(new) else { return };
        _ = socket.send(query);
        self.queries.truncate(MAX_QUERIES - 1);
        self.queries.push_front((client, socket));
    }

    pub fn waits<'a, Name>(&'a self, waits: &mut Waits<'a, Name>, name: fn(Event) -> Name) {
        for (index, listener) in self.published.iter().enumerate() {
            waits.input(name(Event::Visitor(index)), listener.as_fd());
        }
        for (client, socket) in &self.queries {
            waits.input(name(Event::Answer(*client)), socket.as_fd());
        }
    }

    pub fn advance(&self, event: Event, streams: &mut Streams, wire: &mut Wire) -> io::Result<()> {
        match event {
            Event::Visitor(index) => {
                let visitor = self.published[index].accept().ok();
                if let Some((socket, _)) = visitor.filter(|_| streams.sockets() < MAX_CONNECTIONS) {
                    let id = streams.new_id();
                    wire.send(ToGuest::Dial(id, self.published[index].local_addr()?.port()));
                    streams.add(id, socket.into(), Kind::Socket)?;
                }
            }
            Event::Answer(client) => {
                let mut answer = [0; 2048];
                let found = self.queries.iter().find(|(other, _)| *other == client);
                if let Some(Ok(length)) = found.map(|(_, socket)| socket.recv(&mut answer)) {
                    wire.send_with(ToGuest::Answer(client), &answer[..length]);
                }
            }
        }
        Ok(())
    }
}

/// Tries what the guest's kernel refused. The jail's refuses it too, and tells the gateway.
pub fn repeat(to: SocketAddr, datagram: bool) {
    match datagram {
        true => _ = open(SocketType::DGRAM, &to).map(|it| send(it, &[], SendFlags::empty())),
        false => _ = open(SocketType::STREAM, &to),
    }
}

fn open(kind: SocketType, address: &impl SocketAddrArg) -> rustix::io::Result<OwnedFd> {
    let family: AddressFamily = address.as_any().address_family();
    let socket = socket_with(family, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?;
    match connect(&socket, address) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
        Err(errno) => Err(errno),
    }
}
