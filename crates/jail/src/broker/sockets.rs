//! Makes the sandbox's sockets, and keeps a handle on each until it has been connected.
//!
//! No `connect` or `listen` of the sandbox's reaches the kernel. Whatever address a TCP socket asks
//! for, it is connected over loopback to an end that only the gateway gets.

use std::collections::{BTreeSet, VecDeque};
use std::ffi::OsStr;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixDatagram;
use std::time::{Duration, SystemTime};

use bulkhead_plan::Network;
use bulkhead_plan::endpoint::{RESOLVER, host_listeners};
use bulkhead_sys::seccomp::Call;
use rustix::fs::{AtFlags, OFlags, fcntl_getfl, fcntl_setfl, fstat, stat};
use rustix::io::{Errno, Result};
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{
    self, AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix,
    SocketFlags, SocketType,
};

use super::Answer;
use super::files::{open, own_path};
use crate::caller::{Caller, HERE, descriptor};
use crate::layout::Bare;

/// A socket that is closed before its `connect` is not noticed, so the oldest are forgotten.
const MAX_HELD: usize = 900;
const PATIENCE: Duration = Duration::from_secs(1);
/// A file's time of birth comes from a coarser clock than ours.
const TICK: Duration = Duration::from_millis(10);

pub(super) struct Sockets {
    /// Each with its inode.
    held: VecDeque<(u64, OwnedFd)>,
    gateway: UnixDatagram,
    host_ports: BTreeSet<SocketAddr>,
    since: SystemTime,
}

impl Sockets {
    /// Also returns the gateway's end, an [`Endpoint::Handover`](bulkhead_plan::endpoint::Endpoint).
    pub fn new(network: &Network) -> io::Result<(Self, OwnedFd)> {
        let (gateway, theirs) = UnixDatagram::pair()?;
        gateway.set_write_timeout(Some(PATIENCE)).and(theirs.set_nonblocking(true))?;
        let (host_ports, since) = (host_listeners(network), SystemTime::now() - TICK);
        Ok((Self { held: VecDeque::new(), gateway, host_ports, since }, theirs.into()))
    }

    pub fn make(&mut self, call: &Call) -> Result<Answer> {
        let [family, kind, protocol, ..] = call.arguments.map(|it| it as u32);
        let (flags, kind) =
            (SocketFlags::from_bits_truncate(kind), SocketType::from_raw(kind & 0xf));
        let family = AddressFamily::from_raw(family.try_into().map_err(|_| Errno::AFNOSUPPORT)?);
        match (family, kind, protocol) {
            (AddressFamily::UNIX, SocketType::STREAM | SocketType::SEQPACKET, _) => {}
            (AddressFamily::INET | AddressFamily::INET6, SocketType::STREAM, 0 | 6) => {}
            _ => return Err(Errno::PERM),
        }
        let socket = net::socket_with(family, kind, flags | SocketFlags::CLOEXEC, None)?;
        self.held.drain(..self.held.len().saturating_sub(MAX_HELD - 1));
        self.held.push_back((fstat(&socket)?.st_ino, rustix::io::fcntl_dupfd_cloexec(&socket, 0)?));
        Ok(Answer::Descriptor(socket, flags.contains(SocketFlags::CLOEXEC)))
    }

    /// Does `act` to our handle on the call's socket, and lets that go if it succeeds.
    fn finish(
        &mut self,
        call: &Call,
        act: impl FnOnce(&Self, &OwnedFd) -> Result<()>,
    ) -> Result<Answer> {
        let inode =
            stat(descriptor(call.thread, call.arguments[0])).map_err(|_| Errno::BADF)?.st_ino;
        let index = self.held.iter().rposition(|(own, _)| *own == inode).ok_or(Errno::ISCONN)?;
        act(self, &self.held[index].1)?;
        self.held.remove(index);
        Ok(Answer::Done)
    }

    /// A port or an abstract name would be the host's, and open to its other users.
    pub fn listen(&mut self, call: &Call) -> Result<Answer> {
        self.finish(call, |_, socket| {
            let name = SocketAddrUnix::try_from(net::getsockname(socket)?).ok();
            name.filter(|name| name.path_bytes().is_some()).ok_or(Errno::ACCESS)?;
            net::listen(socket, call.arguments[1] as i32)
        })
    }

    pub fn connect(&mut self, call: &Call, bare: &Bare) -> Result<Answer> {
        let (caller, mut bytes) = (Caller::of(call.thread)?, [0; 128]);
        let length = call.arguments[2] as u32 as usize;
        caller.read(call.arguments[1], bytes.get_mut(..length).ok_or(Errno::INVAL)?)?;
        let part = |at: usize| -> [u8; 16] { std::array::from_fn(|index| bytes[at + index]) };
        let ([a, b, high, low, w, x, y, z, ..], rest) = (part(0), &bytes[2..]);
        let (family, port) =
            (AddressFamily::from_raw(u16::from_ne_bytes([a, b])), u16::from_be_bytes([high, low]));
        self.finish(call, |sockets, socket| match family {
            _ if family != sockopt::socket_domain(socket)? => Err(Errno::AFNOSUPPORT),
            AddressFamily::INET => {
                sockets.to_gateway(socket, (Ipv4Addr::new(w, x, y, z), port).into(), false)
            }
            AddressFamily::INET6 => sockets.to_gateway(
                socket,
                (Ipv6Addr::from(part(8)).to_canonical(), port).into(),
                true,
            ),
            _ => {
                let path = rest.split(|byte| *byte == 0).next().filter(|it| !it.is_empty());
                let path = OsStr::from_bytes(path.ok_or(Errno::CONNREFUSED)?);
                sockets.to_path(
                    socket,
                    open(&caller.reach(HERE, path.as_ref()), AtFlags::empty())?,
                    bare,
                )
            }
        })
    }

    /// One that was granted, or that has been made in a writable folder since the start.
    fn to_path(
        &self,
        socket: &OwnedFd,
        (file, real): (OwnedFd, std::path::PathBuf),
        bare: &Bare,
    ) -> Result<()> {
        let path = own_path(&file);
        let is_new = || {
            std::fs::metadata(&path)
                .and_then(|it| it.created())
                .is_ok_and(|born| born >= self.since)
        };
        if !(bare.sockets.iter().any(|it| it.0 == real) || bare.is_writable(&real) && is_new()) {
            return Err(Errno::ACCESS);
        }
        without_waiting(socket, || net::connect(socket, &SocketAddrUnix::new(path)?))
    }

    fn to_gateway(&self, socket: &OwnedFd, dialled: SocketAddr, ipv6: bool) -> Result<()> {
        // The name server in the host's `resolv.conf` stands for ours.
        let dialled = if dialled.port() == 53 { (RESOLVER, 53).into() } else { dialled };
        if dialled.ip().is_loopback() && !self.host_ports.contains(&dialled) {
            return Err(Errno::CONNREFUSED);
        }
        let errno = |error: io::Error| Errno::from_io_error(&error).unwrap_or(Errno::IO);
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).map_err(errno)?;
        sockopt::set_socket_timeout(&listener, Timeout::Recv, Some(PATIENCE))?;
        let mut meeting = listener.local_addr().map_err(errno)?;
        if ipv6 {
            _ = sockopt::set_ipv6_v6only(socket, false);
            meeting.set_ip(IpAddr::V6(Ipv4Addr::LOCALHOST.to_ipv6_mapped()));
        }
        match without_waiting(socket, || net::connect(socket, &meeting)) {
            Ok(()) | Err(Errno::INPROGRESS) => {}
            failed => return failed,
        }
        // Any user of the host could have come first.
        let own = SocketAddr::try_from(net::getsockname(socket)?)?;
        let is_own =
            |peer: SocketAddr| (peer.ip(), peer.port()) == (own.ip().to_canonical(), own.port());
        let Some((far_end, _)) = listener.accept().ok().filter(|(_, peer)| is_own(*peer)) else {
            // It must not go on trying a port that we are about to give up.
            _ = net::shutdown(socket, net::Shutdown::Both);
            return Err(Errno::CONNREFUSED);
        };
        far_end.set_nonblocking(true).and(far_end.set_nodelay(true)).map_err(errno)?;
        let (fds, mut space) =
            ([far_end.as_fd()], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&fds));
        let text = dialled.to_string();
        net::sendmsg(
            &self.gateway,
            &[IoSlice::new(text.as_bytes())],
            &mut control,
            SendFlags::NOSIGNAL,
        )
        .map(drop)
    }
}

/// The broker serves every process, so it cannot wait for one's peer.
fn without_waiting(socket: &OwnedFd, act: impl FnOnce() -> Result<()>) -> Result<()> {
    let flags = fcntl_getfl(socket)?;
    fcntl_setfl(socket, flags | OFlags::NONBLOCK)?;
    // The sandbox shares that flag, and could clear it again.
    let outcome = bulkhead_sys::signal::with_alarm(PATIENCE, act);
    fcntl_setfl(socket, flags).and(outcome)
}
