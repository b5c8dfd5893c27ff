//! Moves bytes between a socket inside and one outside, and carries their ends across.

use std::io;
use std::pin::{Pin, pin};

use rustix::pipe::{SpliceFlags, splice};
use tokio::sync::SemaphorePermit;
use tokio::time::timeout;

use crate::connection::Connection;
use crate::limits;
use crate::stream::Stream;

/// Why one direction stopped early.
pub enum Break {
    /// Its source failed or was refused, so the stream is incomplete.
    Source(io::Error),
    /// Its destination is gone.
    Destination(io::Error),
}

/// The two sockets of a connection.
#[derive(Clone, Copy)]
pub struct Relay<'a> {
    pub connection: &'a Connection,
    pub inside: &'a Stream,
    pub outside: &'a Stream,
}

impl<'a> Relay<'a> {
    /// Relays without looking. `pending` was already read from the inside.
    pub async fn raw(self, pending: Vec<u8>) -> io::Result<()> {
        let (mut up, mut down) = self.flows(pending);
        self.run(up.pass_all(), down.pass_all()).await
    }

    /// The direction out of the sandbox, and the one into it.
    pub fn flows(self, pending: Vec<u8>) -> (Flow<'a>, Flow<'a>) {
        let Self { connection, inside, outside } = self;
        let flow = |from, to, outbound, pending| Flow {
            connection,
            from,
            to,
            outbound,
            pending,
            wide: None,
        };
        (flow(inside, outside, true, pending), flow(outside, inside, false, Vec::new()))
    }

    /// Drives both directions to their end.
    pub async fn run(
        self,
        up: impl Future<Output = Result<(), Break>>,
        down: impl Future<Output = Result<(), Break>>,
    ) -> io::Result<()> {
        let mut up = pin!(async {
            up.await?;
            self.outside.finish();
            self.connection.upload_done();
            Ok(())
        });
        let mut down = pin!(async {
            down.await?;
            self.inside.finish();
            Ok(())
        });
        tokio::select! {
            first = &mut up => self.wind_down(first, self.inside, down).await,
            first = &mut down => self.wind_down(first, self.outside, up).await,
        }
    }

    /// Sees the `other` direction out, once the one that reads `source` has ended.
    async fn wind_down(
        self,
        first: Result<(), Break>,
        source: &Stream,
        other: Pin<&mut impl Future<Output = Result<(), Break>>>,
    ) -> io::Result<()> {
        let last = match first {
            Ok(()) => tokio::select! {
                biased;
                last = other => last,
                // The peer did more than half-close, and the other side may stay silent forever.
                () = source.broken() => Ok(()),
            },
            // What the vanished peer sent before it went is still owed to the other side.
            Err(Break::Destination(error)) => {
                timeout(limits::LINGER, other).await.unwrap_or(Err(Break::Source(error)))
            }
            Err(Break::Source(error)) => Err(Break::Source(error)),
        };
        match last {
            Ok(()) => Ok(()),
            Err(Break::Destination(error)) => Err(error),
            Err(Break::Source(error)) => {
                self.inside.abort();
                self.outside.abort();
                Err(error)
            }
        }
    }
}

/// One direction of a connection.
pub struct Flow<'a> {
    connection: &'a Connection,
    from: &'a Stream,
    to: &'a Stream,
    outbound: bool,
    wide: Option<SemaphorePermit<'a>>,
    /// Read, but not yet passed on.
    pub pending: Vec<u8>,
}

impl Flow<'_> {
    /// Reads more into `pending`. Returns false at the end of the stream.
    pub async fn fill(&mut self) -> Result<bool, Break> {
        Ok(self.from.fill(&mut self.pending).await.map_err(Break::Source)? > 0)
    }

    /// Passes on the first `count` pending bytes.
    pub async fn forward(&mut self, count: usize) -> Result<(), Break> {
        self.to.send(&self.pending[..count]).await.map_err(Break::Destination)?;
        self.pending.drain(..count);
        self.count(count);
        Ok(())
    }

    /// Passes on everything up to the end of the stream.
    pub async fn pass_all(&mut self) -> Result<(), Break> {
        self.pass(u64::MAX).await.map(drop)
    }

    /// Passes on the next `left` bytes unseen. Returns false if the stream ends first.
    pub async fn pass(&mut self, mut left: u64) -> Result<bool, Break> {
        let up_to = |count: usize, left: u64| count.min(left.try_into().unwrap_or(usize::MAX));
        loop {
            let count = up_to(self.pending.len(), left);
            self.forward(count).await?;
            left -= count as u64;
            // Small messages are cheaper to copy. A full buffer means that more is coming.
            let mut bulk = count >= limits::BUFFER_BYTES / 2;
            while bulk && left > 0 {
                let count = self.splice(up_to(limits::PIPE_BYTES, left)).await?;
                left -= count as u64;
                bulk = count >= limits::BUFFER_BYTES / 2;
            }
            if left == 0 {
                return Ok(true);
            }
            if !self.fill().await? {
                return Ok(false);
            }
        }
    }

    /// Moves up to `most` bytes through a pipe. Zero means that the caller must read instead.
    async fn splice(&mut self, most: usize) -> Result<usize, Break> {
        const FLAGS: SpliceFlags = SpliceFlags::NONBLOCK;
        let pipes = &self.connection.shared.pipes;
        self.pending = Vec::new();
        let mut filled = None;
        let read = self.from.read_with(|socket| {
            let Some(pipe) = pipes.take() else { return Ok(0) };
            let result = splice(socket, None, &pipe.input, None, most, FLAGS);
            match result {
                Ok(1..) => filled = Some(pipe),
                _ => pipes.give_back(pipe),
            }
            result
        });
        let count = read.await.map_err(Break::Source)?;
        let Some(pipe) = filled else { return Ok(0) };
        let mut left = count;
        while left > 0 {
            let write = self.to.write_with(|to| splice(&pipe.output, None, to, None, left, FLAGS));
            let written = write.await.map_err(Break::Destination)?;
            self.count(written);
            left -= written;
        }
        pipes.give_back(pipe);
        Ok(count)
    }

    /// Accounts for bytes that were passed on. Socket buffers grow with traffic, so this is also
    /// where they are bounded.
    fn count(&mut self, bytes: usize) {
        if self.connection.count(self.outbound, bytes).contains(&(limits::NARROW_BYTES as u64)) {
            self.wide = self.connection.shared.wide_flows.try_acquire().ok();
            if self.wide.is_none() {
                self.from.narrow(self.to);
            }
        }
    }
}
