//! Carries what a command writes to one of the caller's streams, without ever blocking on it.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, ioctl_fionbio, ioctl_fionread};
use rustix::net::{SendFlags, send};
use rustix::pipe::{SpliceFlags, splice};

use super::Wait;
use super::streams::{Kind, Outer};

pub const CHUNK: usize = 64 << 10;
/// A terminal that says it has room takes this much without a long wait.
const TERMINAL_CHUNK: usize = 4096;

pub struct Output<'a> {
    /// Closed when the caller's side fails, so that the command gets its `SIGPIPE`.
    from: Option<OwnedFd>,
    to: Outer<'a>,
    pending: Vec<u8>,
    /// Whether the caller's pipe was full.
    blocked: bool,
    /// Once the command has ended, how much of its output is still in the pipe.
    left: Option<usize>,
    /// Why output was lost, unless its reader simply left.
    pub failure: Option<Errno>,
}

impl<'a> Output<'a> {
    pub fn new(from: OwnedFd, to: Outer<'a>) -> io::Result<Self> {
        ioctl_fionbio(&from, true)?;
        let (pending, blocked, left, failure) = Default::default();
        Ok(Self { from: Some(from), to, pending, blocked, left, failure })
    }

    /// The caller's stream is watched while idle too, since its reader may leave.
    pub fn waits(&self) -> [Wait<'_>; 2] {
        match &self.from {
            _ if self.blocked || !self.pending.is_empty() => {
                [None, Some((self.to.fd, PollFlags::OUT))]
            }
            Some(from) => {
                [Some((from.as_fd(), PollFlags::IN)), Some((self.to.fd, PollFlags::empty()))]
            }
            None => [None, None],
        }
    }

    pub fn advance(&mut self, [readable, outer]: [bool; 2]) {
        let idle = !self.blocked && self.pending.is_empty();
        let outcome = match (readable, outer) {
            (false, false) => return,
            (_, true) if idle => Err(Errno::PIPE),
            _ if self.to.kind == Kind::Pipe => self.splice(),
            _ if idle => self.read().and_then(|()| self.write_unless_terminal()),
            _ => write(self.to, &mut self.pending),
        };
        if failed(outcome) {
            (self.from, self.blocked) = (None, false);
            self.pending.clear();
            self.failure = outcome.err().filter(|it| ![Errno::PIPE, Errno::CONNRESET].contains(it));
        }
    }

    /// Whole buffers move, so a write that was atomic inside stays so in a shared pipe.
    fn splice(&mut self) -> rustix::io::Result<()> {
        let Some(from) = &self.from else { return Ok(()) };
        let most = self.left.unwrap_or(usize::MAX >> 1);
        let moved = splice(from, None, self.to.fd, None, most, SpliceFlags::NONBLOCK);
        self.blocked = moved == Err(Errno::AGAIN) && ioctl_fionread(from)? > 0;
        moved.map(|count| self.took(count))
    }

    fn read(&mut self) -> rustix::io::Result<()> {
        let Some(from) = &self.from else { return Ok(()) };
        self.pending.reserve(CHUNK);
        let count = rustix::io::read(from, rustix::buffer::spare_capacity(&mut self.pending))?;
        self.took(count);
        Ok(())
    }

    fn write_unless_terminal(&mut self) -> rustix::io::Result<()> {
        match self.to.kind {
            Kind::Terminal => Ok(()),
            _ => write(self.to, &mut self.pending),
        }
    }

    fn took(&mut self, count: usize) {
        self.left = self.left.map(|left| left.saturating_sub(count));
        if count == 0 || self.left == Some(0) {
            self.from = None;
        }
    }

    /// A process that the command left behind may hold the pipe, so its end is not awaited.
    pub fn close(&mut self) {
        let left = self.from.as_ref().and_then(|from| ioctl_fionread(from).ok()).unwrap_or(0);
        self.left = Some(left as usize);
        if left == 0 {
            (self.from, self.blocked) = (None, false);
        }
    }

    /// The pipe, if something can still write to it.
    pub fn lingering(&self) -> Option<OwnedFd> {
        let from = self.from.as_ref()?;
        let hung_up =
            poll(&mut [PollFd::new(from, PollFlags::empty())], Some(&Timespec::default()));
        (hung_up == Ok(0)).then(|| from.try_clone().ok())?
    }

    pub fn is_done(&self) -> bool {
        self.from.is_none() && self.pending.is_empty()
    }
}

/// Writes as much of `pending` as `to` takes, and removes that. The caller's descriptor is shared
/// with other programs, so it cannot be made non-blocking.
pub fn write(to: Outer<'_>, pending: &mut Vec<u8>) -> rustix::io::Result<()> {
    if pending.is_empty() {
        return Ok(());
    }
    let written = match to.kind {
        Kind::Socket => send(to.fd, pending, SendFlags::DONTWAIT | SendFlags::NOSIGNAL),
        Kind::Terminal => rustix::io::write(to.fd, &pending[..pending.len().min(TERMINAL_CHUNK)]),
        _ => rustix::io::write(to.fd, pending),
    };
    written.map(|count| drop(pending.drain(..count)))
}

/// Whether trying again is of no use.
pub fn failed(outcome: rustix::io::Result<()>) -> bool {
    !matches!(outcome, Ok(()) | Err(Errno::AGAIN | Errno::INTR))
}
