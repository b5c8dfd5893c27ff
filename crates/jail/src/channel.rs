//! Typed messages, with descriptors, over a Unix stream socket.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, send, sendmsg,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The kernel's limit for one message.
const MAX_FDS: usize = 253;
const MAX_BYTES: usize = 64 << 20;

/// One end of a conversation. Each message is a 32-bit length, then that many bytes.
#[derive(Debug)]
pub struct Channel(UnixStream);

impl Channel {
    /// Our end, and the descriptor for the other process.
    pub fn pair() -> io::Result<(Self, OwnedFd)> {
        UnixStream::pair().map(|(ours, theirs)| (Self(ours), theirs.into()))
    }

    /// Sends one message. It waits for room.
    pub fn send(&self, message: &impl Serialize, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut frame = postcard::to_extend(message, vec![0; 4]).map_err(io::Error::other)?;
        let length = frame.len() - 4;
        if length > MAX_BYTES || fds.len() > MAX_FDS {
            return Err(io::Error::other(format!(
                "the limit is {MAX_FDS} mounts or ports, and {MAX_BYTES} bytes of arguments"
            )));
        }
        frame[..4].copy_from_slice(&(length as u32).to_le_bytes());

        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !fds.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(fds));
        }
        let flags = SendFlags::NOSIGNAL;
        let mut sent =
            retry_on_intr(|| sendmsg(self, &[IoSlice::new(&frame)], &mut control, flags))?;
        while sent < frame.len() {
            sent += retry_on_intr(|| send(self, &frame[sent..], flags))?;
        }
        Ok(())
    }

    /// Waits for the next message. A closed channel is an `UnexpectedEof`.
    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<OwnedFd>)> {
        let mut header = [0; 4];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::CMSG_CLOEXEC;
        let got = retry_on_intr(|| {
            recvmsg(self, &mut [IoSliceMut::new(&mut header)], &mut control, flags)
        })?;
        let mut fds = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                fds.extend(rights);
            }
        }
        if got.flags.contains(ReturnFlags::CTRUNC) {
            return Err(io::Error::other("too many open files; raise `ulimit -n`"));
        }
        (&self.0).read_exact(&mut header[got.bytes..])?;
        let length = u32::from_le_bytes(header) as usize;
        if length > MAX_BYTES {
            return Err(ErrorKind::InvalidData.into());
        }
        let mut body = vec![0; length];
        (&self.0).read_exact(&mut body)?;
        Ok((postcard::from_bytes(&body).map_err(io::Error::other)?, fds))
    }
}

impl From<UnixStream> for Channel {
    fn from(stream: UnixStream) -> Self {
        Self(stream)
    }
}

impl From<OwnedFd> for Channel {
    fn from(fd: OwnedFd) -> Self {
        Self(fd.into())
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Borrows each descriptor, for sending.
pub(crate) fn borrow_all(fds: &[OwnedFd]) -> Vec<BorrowedFd<'_>> {
    fds.iter().map(AsFd::as_fd).collect()
}
