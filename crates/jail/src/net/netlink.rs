//! Builds netlink requests and sends them.

use std::io;
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType};

const NLM_F_REQUEST: u16 = 0x1;
pub const NLM_F_CREATE: u16 = 0x400;
pub const NLM_F_APPEND: u16 = 0x800;
const NLA_F_NESTED: u16 = 0x8000;
const HEADER_LEN: usize = 16;

/// Opens a netlink socket. No protocol means routing.
pub fn open(protocol: Option<Protocol>) -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok(net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, protocol)?)
}

/// Messages that go to the kernel in one call.
#[derive(Default)]
pub struct Request(Vec<u8>);

impl Request {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Adds a message: `struct nlmsghdr`, the fixed part for its kind, then attributes.
    pub fn message(&mut self, kind: u16, flags: u16, fixed: &[u8], fill: impl FnOnce(&mut Self)) {
        let start = self.0.len();
        self.0.extend([0; 4]);
        self.0.extend(kind.to_ne_bytes());
        self.0.extend((flags | NLM_F_REQUEST).to_ne_bytes());
        self.0.resize(start + HEADER_LEN, 0);
        self.0.extend(fixed);
        fill(self);
        let length = (self.0.len() - start) as u32;
        self.0[start..start + 4].copy_from_slice(&length.to_ne_bytes());
    }

    /// Adds an attribute that holds further attributes.
    pub fn nested(&mut self, kind: u16, fill: impl FnOnce(&mut Self)) {
        self.attribute(kind | NLA_F_NESTED, fill);
    }

    pub fn bytes(&mut self, kind: u16, value: &[u8]) {
        self.attribute(kind, |request| request.0.extend(value));
    }

    pub fn text(&mut self, kind: u16, value: &str) {
        self.attribute(kind, |request| request.0.extend(value.bytes().chain([0])));
    }

    /// Adds a number in network order, as netfilter wants it.
    pub fn be32(&mut self, kind: u16, value: u32) {
        self.bytes(kind, &value.to_be_bytes());
    }

    fn attribute(&mut self, kind: u16, fill: impl FnOnce(&mut Self)) {
        let start = self.0.len();
        self.0.extend([0; 2]);
        self.0.extend(kind.to_ne_bytes());
        fill(self);
        let length = (self.0.len() - start) as u16;
        self.0[start..start + 2].copy_from_slice(&length.to_ne_bytes());
        self.0.resize(self.0.len().next_multiple_of(4), 0);
    }

    /// Sends the messages, forgets them, and returns the first error that they caused.
    pub fn send(&mut self, socket: &OwnedFd) -> io::Result<()> {
        net::send(socket, &self.0, SendFlags::empty())?;
        self.0.clear();
        // The kernel acts during `send`. No acknowledgement was asked for, so any reply is a
        // `struct nlmsgerr`, which starts with a negative error number.
        let mut reply = [0; HEADER_LEN + 4];
        match net::recv(socket, &mut reply, RecvFlags::empty()) {
            Err(Errno::AGAIN) => Ok(()),
            Err(errno) => Err(errno.into()),
            Ok(_) => {
                let [.., a, b, c, d] = reply;
                Err(io::Error::from_raw_os_error(i32::from_ne_bytes([a, b, c, d]).wrapping_neg()))
            }
        }
    }
}
