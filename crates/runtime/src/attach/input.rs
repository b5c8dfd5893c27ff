//! Carries the caller's standard input to a command, and takes only what the command reads.
//!
//! In `while read line; do bulkhead run -- make "$line"; done` the rest of the input must be left
//! for the loop. So bytes are first only *lent*: copied into the command's pipe, but not taken
//! from the caller's until the command has read them.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::buffer::spare_capacity;
use rustix::event::PollFlags;
use rustix::fs::{SeekFrom, seek};
use rustix::io::{Errno, Result, ioctl_fionbio, ioctl_fionread, read, write};
use rustix::net::{RecvFlags, recv};
use rustix::pipe::{SpliceFlags, fcntl_setpipe_size, splice, tee};

use super::Wait;
use super::output::CHUNK;
use super::streams::{Kind, Outer};

/// A pipe of one page is writable only when it is empty, which tells us that a loan was read.
const LOAN: usize = 4096;
/// A command that has read this much from a pipe or socket gets the rest at full speed.
const EXACT_BYTES: usize = 64 << 10;

pub struct Input<'a> {
    from: Outer<'a>,
    to: Option<OwnedFd>,
    /// The command's end, which tells how much it has not read.
    unread: OwnedFd,
    pending: Vec<u8>,
    /// Bytes in the command's pipe that are still in the caller's stream too.
    lent: usize,
    /// How much more is lent before it is simply moved.
    exact: usize,
    /// Bytes that were copied, and so taken from the caller's stream.
    taken: usize,
    /// Whether the command's pipe was full.
    blocked: bool,
}

impl<'a> Input<'a> {
    pub fn new(from: Outer<'a>, to: OwnedFd, unread: OwnedFd) -> io::Result<Self> {
        ioctl_fionbio(&to, true)?;
        let lends = matches!(from.kind, Kind::Pipe | Kind::Socket);
        if lends {
            fcntl_setpipe_size(&to, LOAN)?;
        }
        let exact = if lends { EXACT_BYTES } else { 0 };
        let (pending, lent, taken, blocked) = Default::default();
        Ok(Self { from, to: Some(to), unread, pending, lent, exact, taken, blocked })
    }

    pub fn wait(&self) -> Wait<'_> {
        let to = self.to.as_ref()?;
        Some(match self.lent > 0 || self.blocked || !self.pending.is_empty() {
            true => (to.as_fd(), PollFlags::OUT),
            false => (self.from.fd, PollFlags::IN),
        })
    }

    pub fn advance(&mut self) {
        if !matches!(self.step(), Ok(1..) | Err(Errno::AGAIN | Errno::INTR)) {
            self.to = None;
        }
    }

    /// Zero means that the input has ended.
    fn step(&mut self) -> Result<usize> {
        let Some(to) = &self.to else { return Ok(0) };
        if self.lent > 0 {
            let lent = std::mem::take(&mut self.lent);
            self.exact = self.exact.saturating_sub(lent);
            if self.exact == 0 {
                _ = fcntl_setpipe_size(to, CHUNK);
            }
            return self.discard(lent).map(|()| lent);
        }
        let flags = SpliceFlags::NONBLOCK;
        let moved = match self.from.kind {
            Kind::Pipe if self.exact > 0 => tee(self.from.fd, to, LOAN, flags),
            Kind::Pipe => splice(self.from.fd, None, to, None, CHUNK, flags),
            Kind::Socket if self.exact > 0 => {
                let mut bytes = [0; LOAN];
                let (count, _) =
                    recv(self.from.fd, &mut bytes, RecvFlags::PEEK | RecvFlags::DONTWAIT)?;
                write(to, &bytes[..count])
            }
            _ => return self.copy(),
        };
        // Either side may be the one that is not ready, so they are awaited in turn.
        self.blocked = moved == Err(Errno::AGAIN) && !self.blocked;
        moved.inspect(|count| self.lent = if self.exact > 0 { *count } else { 0 })
    }

    fn copy(&mut self) -> Result<usize> {
        let Some(to) = &self.to else { return Ok(0) };
        if self.pending.is_empty() {
            self.pending.reserve(CHUNK);
            let space = spare_capacity(&mut self.pending);
            self.taken += match self.from.kind {
                Kind::Socket => recv(self.from.fd, space, RecvFlags::DONTWAIT)?.0,
                _ => read(self.from.fd, space)?,
            };
        }
        write(to, &self.pending).inspect(|count| drop(self.pending.drain(..*count)))
    }

    /// Takes bytes that were lent. Another reader may have been faster, so this never waits.
    fn discard(&self, count: usize) -> Result<()> {
        if self.from.kind == Kind::Socket {
            return recv(self.from.fd, &mut [0; LOAN][..count], RecvFlags::DONTWAIT).map(drop);
        }
        let null = File::options().write(true).open("/dev/null").map_err(|_| Errno::IO)?;
        splice(self.from.fd, None, null, None, count, SpliceFlags::NONBLOCK).map(drop)
    }
}

impl Drop for Input<'_> {
    fn drop(&mut self) {
        let unread = ioctl_fionread(&self.unread).unwrap_or(0) as usize;
        if self.from.kind == Kind::File {
            // The command can write to its own pipe, and must not rewind us past its start.
            let back = (unread + self.pending.len()).min(self.taken);
            _ = seek(self.from.fd, SeekFrom::Current(-(back as i64)));
        } else if self.lent > unread {
            _ = self.discard(self.lent - unread);
        }
    }
}
