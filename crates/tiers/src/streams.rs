//! Joins pipes, terminals and sockets on one side of the wire to their like on the other.
//!
//! A sender may have only a window of bytes on its way, so one stream that nobody reads stalls no
//! other, and a guest cannot make the bridge hold more than that for each.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::io::{Errno, ioctl_fionbio, ioctl_fionread, read, write};
use rustix::net::{Shutdown, shutdown, sockopt};
use rustix::pipe::{PipeFlags, SpliceFlags, pipe_with, tee};
use serde::Serialize;

use crate::protocol::{Flow, StreamId};
use crate::waits::Waits;
use crate::wire::{Incoming, Wire, broken};

pub const WINDOW: usize = 256 << 10;
const CHUNK: usize = 64 << 10;
const TERMINAL_WRITE: usize = 1024;
/// Input is lent until a command has read this much, and then simply moved.
const EXACT_BYTES: usize = 256 << 10;
/// More than a pipe or a terminal holds, so a process that was left behind cannot keep a job.
const LAST_OUTPUT: usize = 1 << 20;
/// Nothing signals that a pipe was read, so loans are checked on a timer that slows to this.
const SLOWEST_CHECK: Duration = Duration::from_millis(64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A pipe that we read.
    Source,
    /// The same, but bytes stay in it until the command has read them.
    Input,
    /// A pipe that we write.
    Sink,
    Terminal,
    Socket,
    /// A pipe that we read, and whose other side is gone. What comes is dropped.
    Orphan,
}

struct Stream {
    fd: OwnedFd,
    kind: Kind,
    reading: bool,
    writing: bool,
    /// Bytes sent and not yet credited.
    in_flight: usize,
    /// How much more is lent.
    exact: usize,
    /// Once its job has ended, how much more is read.
    left: Option<usize>,
    pending: Vec<u8>,
    /// Bytes received and not yet credited.
    owed: usize,
    /// Whether those were lent to us.
    borrowed: bool,
    /// Once its job has ended, how much of `pending` is that job's.
    marked: Option<usize>,
    /// Set once no more will come, and true for a reset.
    end: Option<bool>,
}

pub struct Streams {
    all: BTreeMap<StreamId, Stream>,
    buffer: Vec<u8>,
    check_after: Duration,
    last_id: StreamId,
}

impl Default for Streams {
    fn default() -> Self {
        let buffer = vec![0; CHUNK];
        Self { all: BTreeMap::new(), buffer, check_after: SLOWEST_CHECK, last_id: 0 }
    }
}

/// The sending half of a wire.
pub trait Peer {
    fn tell(&mut self, flow: Flow, bytes: &[u8]);
}

impl<Out: Serialize + From<Flow>, In: Incoming> Peer for Wire<Out, In> {
    fn tell(&mut self, flow: Flow, bytes: &[u8]) {
        self.send_with(flow, bytes);
    }
}

/// Tells the other side that its new stream leads nowhere.
pub fn refuse(id: StreamId, peer: &mut dyn Peer) {
    peer.tell(Flow::End { id, reset: true }, &[]);
    peer.tell(Flow::Gone(id), &[]);
}

impl Streams {
    pub fn of_agent() -> Self {
        Self { last_id: 1, ..Self::default() }
    }

    pub fn new_id(&mut self) -> StreamId {
        loop {
            self.last_id = self.last_id.wrapping_add(2);
            if !self.all.contains_key(&self.last_id) {
                return self.last_id;
            }
        }
    }

    pub fn add(&mut self, id: StreamId, fd: OwnedFd, kind: Kind) -> io::Result<()> {
        ioctl_fionbio(&fd, true)?;
        if kind == Kind::Socket {
            _ = sockopt::set_tcp_nodelay(&fd, true);
        }
        let stream = Stream {
            fd,
            kind,
            reading: kind != Kind::Sink,
            writing: !matches!(kind, Kind::Source | Kind::Input | Kind::Orphan),
            in_flight: 0,
            exact: if kind == Kind::Input { EXACT_BYTES } else { 0 },
            left: None,
            pending: Vec::new(),
            owed: 0,
            borrowed: false,
            marked: None,
            end: None,
        };
        self.all.insert(id, stream);
        Ok(())
    }

    pub fn get(&self, id: StreamId) -> Option<BorrowedFd<'_>> {
        self.all.get(&id).map(|stream| stream.fd.as_fd())
    }

    /// Whether all that a job wrote to this stream has been passed on.
    pub fn delivered(&self, id: StreamId) -> bool {
        self.all.get(&id).is_none_or(|stream| stream.marked == Some(0))
    }

    /// For a copy of a machine, whose streams led to the original's bridge. Its processes can go
    /// on writing to their pipes, and find all else closed.
    pub fn orphan_all(&mut self) -> io::Result<()> {
        let pipes = std::mem::take(&mut self.all).into_values();
        for pipe in pipes.filter(|it| matches!(it.kind, Kind::Source | Kind::Orphan)) {
            let id = self.new_id();
            self.add(id, pipe.fd, Kind::Orphan)?;
        }
        Ok(())
    }

    /// Whether some connection may still bring bytes from the other side.
    pub fn expects_traffic(&self) -> bool {
        self.all.values().any(|stream| stream.kind == Kind::Socket && stream.writing)
    }

    pub fn sockets(&self) -> usize {
        self.all.values().filter(|stream| stream.kind == Kind::Socket).count()
    }

    pub fn close(&mut self, id: StreamId, peer: &mut dyn Peer) {
        if self.all.remove(&id).is_some() {
            refuse(id, peer);
        }
    }

    /// Its job has ended: nothing more goes in, and what was written comes out now.
    pub fn finish(&mut self, id: StreamId, peer: &mut dyn Peer) {
        let Some(stream) = self.all.get_mut(&id) else { return };
        stream.left = Some(LAST_OUTPUT);
        if stream.kind == Kind::Sink {
            stream.stop_writing(id, peer);
        }
    }

    /// A stream that is unknown may have been closed just now.
    pub fn obey(&mut self, flow: Flow, bytes: &[u8], peer: &mut dyn Peer) -> io::Result<()> {
        let (Flow::Data(id)
        | Flow::Loan(id)
        | Flow::Credit(id, _)
        | Flow::End { id, .. }
        | Flow::Mark(id)
        | Flow::Gone(id)) = flow;
        let Some(stream) = self.all.get_mut(&id) else { return Ok(()) };
        match flow {
            Flow::Data(_) | Flow::Loan(_) if stream.writing => {
                stream.owed += bytes.len();
                if stream.owed > WINDOW {
                    return Err(broken("more than it had credit for"));
                }
                stream.borrowed = matches!(flow, Flow::Loan(_));
                if stream.borrowed {
                    self.check_after = Duration::from_micros(500);
                }
                stream.pending.extend_from_slice(bytes);
            }
            Flow::Data(_) | Flow::Loan(_) => {}
            Flow::Credit(_, count) => stream.credited(count as usize, &mut self.buffer)?,
            Flow::End { reset, .. } => stream.end = Some(reset),
            Flow::Mark(_) => stream.marked = Some(stream.pending.len()),
            Flow::Gone(_) => stream.reading = false,
        }
        stream.write(id, peer);
        Ok(())
    }

    /// Does what needs no event, and says how soon to call again.
    pub fn tick(&mut self, peer: &mut dyn Peer) -> Option<Duration> {
        let mut lent = false;
        for (id, stream) in &mut self.all {
            while stream.left.is_some() && stream.may_read() {
                stream.read(*id, &mut self.buffer, peer);
            }
            if stream.borrowed {
                stream.credit(*id, peer);
                lent |= stream.owed > 0;
            }
        }
        self.all.retain(|_, stream| stream.reading || stream.writing);
        self.check_after = (self.check_after * 2).min(SLOWEST_CHECK);
        lent.then_some(self.check_after)
    }

    /// With a congested wire, no stream is read.
    pub fn waits<'a, Name>(
        &'a self,
        waits: &mut Waits<'a, Name>,
        name: fn(StreamId) -> Name,
        congested: bool,
    ) {
        for (id, stream) in &self.all {
            let mut flags = PollFlags::empty();
            flags.set(PollFlags::IN, stream.may_read() && !congested);
            flags.set(PollFlags::OUT, !stream.pending.is_empty());
            // An idle pipe is watched too, since its reader may leave.
            if !flags.is_empty() || stream.kind == Kind::Sink {
                waits.add(name(*id), stream.fd.as_fd(), flags);
            }
        }
    }

    pub fn advance(&mut self, id: StreamId, events: PollFlags, peer: &mut dyn Peer) {
        let Some(stream) = self.all.get_mut(&id) else { return };
        if stream.kind == Kind::Sink && events.contains(PollFlags::ERR) {
            return stream.stop_writing(id, peer);
        }
        stream.write(id, peer);
        if events != PollFlags::OUT && stream.may_read() {
            stream.read(id, &mut self.buffer, peer);
        }
    }
}

impl Stream {
    fn may_read(&self) -> bool {
        self.reading && self.in_flight < if self.exact > 0 { 1 } else { WINDOW - 1 }
    }

    fn read(&mut self, id: StreamId, buffer: &mut [u8], peer: &mut dyn Peer) {
        let buffer = &mut buffer[..CHUNK.min(WINDOW - self.in_flight)];
        let (got, flow) = match self.exact {
            0 if self.kind == Kind::Terminal => (self.read_line_ends(buffer), Flow::Data(id)),
            0 => (read(&self.fd, &mut *buffer), Flow::Data(id)),
            _ => (self.peek(buffer), Flow::Loan(id)),
        };
        match got {
            Ok(1..) if self.kind == Kind::Orphan => return,
            Ok(count @ 1..) => {
                peer.tell(flow, &buffer[..count]);
                self.in_flight += count;
                self.left = self.left.map(|left| left.saturating_sub(count));
                if self.left != Some(0) {
                    return;
                }
            }
            Err(Errno::AGAIN | Errno::INTR) if self.left.is_none() => return,
            _ => {}
        }
        if self.kind == Kind::Source && got != Ok(0) && self.left.take().is_some() {
            return peer.tell(Flow::Mark(id), &[]);
        }
        self.reading = false;
        peer.tell(Flow::End { id, reset: got.is_err() && self.kind == Kind::Socket }, &[]);
        if self.kind == Kind::Terminal {
            self.stop_writing(id, peer);
        }
    }

    /// The supervisor must get a return together with its newline.
    fn read_line_ends(&self, buffer: &mut [u8]) -> rustix::io::Result<usize> {
        let most = (buffer.len() - 1).max(1);
        let count = read(&self.fd, &mut buffer[..most])?;
        match buffer[..count].ends_with(b"\r") && count < buffer.len() {
            true => Ok(count + read(&self.fd, &mut buffer[count..=count]).unwrap_or(0)),
            false => Ok(count),
        }
    }

    fn peek(&self, buffer: &mut [u8]) -> rustix::io::Result<usize> {
        let (copy, writer) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        match tee(&self.fd, &writer, buffer.len(), SpliceFlags::NONBLOCK)? {
            0 => Ok(0),
            _ => read(copy, buffer),
        }
    }

    fn credited(&mut self, count: usize, buffer: &mut [u8]) -> io::Result<()> {
        let left = self.in_flight.checked_sub(count);
        self.in_flight = left.ok_or_else(|| broken("credit for more than it was given"))?;
        if self.exact > 0 && count > 0 {
            _ = read(&self.fd, &mut buffer[..count]);
            // The loan that is out is settled as a loan.
            self.exact = self.exact.saturating_sub(count).max(usize::from(self.in_flight > 0));
        }
        Ok(())
    }

    fn write(&mut self, id: StreamId, peer: &mut dyn Peer) {
        if !self.pending.is_empty() {
            let mut part = &self.pending[..];
            // A terminal hands a longer write to its reader in pieces, cut anywhere.
            if self.kind == Kind::Terminal && part.len() > TERMINAL_WRITE {
                part = &part[..TERMINAL_WRITE - usize::from(part[TERMINAL_WRITE - 1] == b'\r')];
            }
            match write(&self.fd, part) {
                Ok(count) => {
                    self.pending.drain(..count);
                    self.marked = self.marked.map(|left| left.saturating_sub(count));
                }
                Err(Errno::AGAIN | Errno::INTR) => {}
                Err(_) => return self.stop_writing(id, peer),
            }
            self.credit(id, peer);
        }
        if let Some(reset) = self.end.filter(|_| self.writing && self.pending.is_empty()) {
            self.writing = false;
            match self.kind {
                Kind::Socket if !reset => _ = shutdown(&self.fd, Shutdown::Write),
                Kind::Sink => {}
                _ => {
                    _ = sockopt::set_socket_linger(&self.fd, Some(Duration::ZERO));
                    self.reading = false;
                    peer.tell(Flow::End { id, reset }, &[]);
                }
            }
        }
    }

    fn credit(&mut self, id: StreamId, peer: &mut dyn Peer) {
        let unread = if self.borrowed { ioctl_fionread(&self.fd).unwrap_or(0) } else { 0 };
        let done = self.owed.saturating_sub(self.pending.len() + unread as usize);
        if done >= if self.borrowed { 1 } else { WINDOW / 4 } {
            self.owed -= done;
            peer.tell(Flow::Credit(id, done as u32), &[]);
        }
    }

    fn stop_writing(&mut self, id: StreamId, peer: &mut dyn Peer) {
        if std::mem::take(&mut self.writing) {
            self.credit(id, peer);
            (self.pending, self.borrowed) = (Vec::new(), false);
            peer.tell(Flow::Gone(id), &[]);
        }
    }
}
