//! A byte stream between the bridge and the guest, as frames.
//!
//! A frame is two 32-bit lengths, a message of the first and plain bytes of the second. Neither
//! end ever blocks on the other.

use std::io::{self, ErrorKind};
use std::marker::PhantomData;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::buffer::spare_capacity;
use rustix::event::PollFlags;
use rustix::io::{Errno, ioctl_fionbio, read, write};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::waits::Waits;

/// The largest request or reply of the file server, with its header.
pub const MAX_PAYLOAD: usize = (1 << 20) + 4096;
/// With this much unsent, nothing more is taken from any source.
const CONGESTED: usize = 4 << 20;
const READ: usize = 128 << 10;
/// A serial port gives this much at a read, however much it has.
const PORT_READ: usize = 4096;
const HEADER: usize = 8;

/// A message that arrives, and how long its sender may make it.
pub trait Incoming: DeserializeOwned {
    const MAX_BYTES: usize;
}

pub struct Wire<Out, In> {
    input: OwnedFd,
    output: OwnedFd,
    received: Vec<u8>,
    /// How much of `received` has been handed on.
    taken: usize,
    unsent: Vec<u8>,
    sent: usize,
    messages: PhantomData<fn(Out) -> In>,
}

impl<Out: Serialize, In: Incoming> Wire<Out, In> {
    pub fn new(input: OwnedFd, output: OwnedFd) -> io::Result<Self> {
        ioctl_fionbio(&input, true)?;
        ioctl_fionbio(&output, true)?;
        let (received, taken, unsent, sent, messages) = Default::default();
        Ok(Self { input, output, received, taken, unsent, sent, messages })
    }

    pub fn over(socket: OwnedFd) -> io::Result<Self> {
        Self::new(socket.try_clone()?, socket)
    }

    pub fn send(&mut self, message: impl Into<Out>) {
        self.send_with(message, &[]);
    }

    pub fn send_with(&mut self, message: impl Into<Out>, payload: &[u8]) {
        let message = postcard::to_stdvec(&message.into()).expect("a message is plain data");
        for length in [message.len(), payload.len()] {
            self.unsent.extend_from_slice(&(length as u32).to_le_bytes());
        }
        self.unsent.extend_from_slice(&message);
        self.unsent.extend_from_slice(payload);
    }

    pub fn unsent(&self) -> usize {
        self.unsent.len() - self.sent
    }

    pub fn congested(&self) -> bool {
        self.unsent() > CONGESTED
    }

    /// Writes what the other end takes now.
    pub fn flush(&mut self) -> io::Result<()> {
        self.flush_at_most(self.unsent()).map(drop)
    }

    /// Returns how much was written.
    pub fn flush_at_most(&mut self, most: usize) -> io::Result<usize> {
        let (start, end) = (self.sent, self.sent + most);
        while self.sent < end {
            match write(&self.output, &self.unsent[self.sent..end]) {
                Ok(count) => self.sent += count,
                Err(Errno::AGAIN | Errno::INTR) => break,
                Err(errno) => return Err(errno.into()),
            }
        }
        let written = self.sent - start;
        if self.sent >= self.unsent.len() / 2 {
            self.unsent.drain(..std::mem::take(&mut self.sent));
        }
        Ok(written)
    }

    pub fn input(&self) -> BorrowedFd<'_> {
        self.input.as_fd()
    }

    /// The descriptor to wait on for room, while something is unsent.
    pub fn blocked(&self) -> Option<BorrowedFd<'_>> {
        (self.unsent() > 0).then(|| self.output.as_fd())
    }

    /// Waits until all is written.
    pub fn drain(&mut self) -> io::Result<()> {
        loop {
            self.flush()?;
            let Some(output) = self.blocked() else { return Ok(()) };
            let mut waits = Waits::default();
            waits.add((), output, PollFlags::OUT);
            waits.wait(None)?;
        }
    }

    /// Reads what has arrived. A closed wire is an `UnexpectedEof`.
    pub fn fill(&mut self) -> io::Result<()> {
        self.received.drain(..std::mem::take(&mut self.taken));
        self.received.reserve(READ);
        for round in 0..READ / PORT_READ {
            match read(&self.input, spare_capacity(&mut self.received)) {
                Ok(PORT_READ) => {}
                Ok(0) if round == 0 => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(_) | Err(Errno::AGAIN | Errno::INTR) => break,
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
    }

    /// The next whole frame among those that have arrived.
    pub fn next(&mut self) -> io::Result<Option<(In, Vec<u8>)>> {
        let Some((header, rest)) = self.received[self.taken..].split_first_chunk::<HEADER>() else {
            return Ok(None);
        };
        let lengths = u64::from_le_bytes(*header);
        let (message, payload) = (lengths as u32 as usize, (lengths >> 32) as usize);
        if message > In::MAX_BYTES || payload > MAX_PAYLOAD {
            return Err(broken("a frame that is too long"));
        }
        let Some(frame) = rest.get(..message + payload) else { return Ok(None) };
        self.taken += HEADER + frame.len();
        let (message, payload) = frame.split_at(message);
        let message = postcard::from_bytes(message).map_err(|_| broken("a malformed message"))?;
        Ok(Some((message, payload.into())))
    }
}

/// The other end has sent what it must not.
pub fn broken(what: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, format!("the guest sent {what}"))
}
