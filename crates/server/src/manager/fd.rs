//! A sandbox's pipes and terminals as asynchronous streams.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bulkhead_runtime::kept::{Handle, Process};
use futures_util::FutureExt;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::unix::pipe::{Receiver, Sender};

use crate::error::{Error, Result};

/// Tokio's pipes take a descriptor of any kind, where its `AsyncFd` would need `unsafe`.
#[derive(Debug)]
pub struct Reader(Receiver);

#[derive(Debug)]
pub struct Writer(Sender);

fn watch<T>(fd: OwnedFd, register: fn(OwnedFd) -> io::Result<T>) -> Result<T> {
    let watched =
        rustix::io::ioctl_fionbio(&fd, true).map_err(Into::into).and_then(|()| register(fd));
    watched.map_err(|cause| Error::of_host("watch a command's stream", cause))
}

impl Reader {
    pub fn new(fd: OwnedFd) -> Result<Self> {
        watch(fd, Receiver::from_owned_fd_unchecked).map(Self)
    }

    /// Reads what is there now. A terminal that nothing has open any more reads as ended.
    pub fn read_now(&self, buffer: &mut [u8]) -> io::Result<usize> {
        match rustix::io::read(self, buffer) {
            Err(Errno::IO) => Ok(0),
            read => Ok(read?),
        }
    }

    fn is_stuck(&self) -> bool {
        let ready = self.0.ready(tokio::io::Interest::READABLE).now_or_never();
        ready.is_some_and(|it| it.is_ok_and(|it| it.is_read_closed()))
            && rustix::termios::isatty(self)
    }
}

impl AsFd for Reader {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsyncRead for Reader {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        loop {
            ready!(self.0.poll_read_ready(cx))?;
            match self.0.try_io(|| self.read_now(buffer.initialize_unfilled())) {
                // A terminal that has hung up and been opened again stays ready for good.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock && self.is_stuck() => {
                    return Poll::Ready(Ok(()));
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                read => return Poll::Ready(read.map(|count| buffer.advance(count))),
            }
        }
    }
}

impl Writer {
    pub fn new(fd: OwnedFd) -> Result<Self> {
        watch(fd, Sender::from_owned_fd_unchecked).map(Self)
    }

    fn poll_write(&self, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        loop {
            ready!(self.0.poll_write_ready(cx))?;
            match self.0.try_write(bytes) {
                // A full terminal that has hung up stays ready, and would be tried for ever.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock && !self.has_hung_up() => {}
                written => return Poll::Ready(written),
            }
        }
    }

    fn has_hung_up(&self) -> bool {
        poll(&mut [PollFd::new(&self.0, PollFlags::empty())], Some(&Timespec::default())) == Ok(1)
    }

    pub async fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            bytes = &bytes[std::future::poll_fn(|cx| self.poll_write(cx, bytes)).await?..];
        }
        Ok(())
    }
}

/// Whether a message can be sent without waiting.
pub fn has_room(handle: &Handle) -> bool {
    poll(&mut [PollFd::new(handle, PollFlags::OUT)], Some(&Timespec::default())) == Ok(1)
}

/// Waits for a command's end.
pub async fn end_of(handle: &Handle) -> Result<bulkhead_plan::Report> {
    let failed = |cause| Error::of_host("wait for the command", cause);
    // Only its readiness is used, so it may stay blocking.
    let news = handle.as_fd().try_clone_to_owned().and_then(Receiver::from_owned_fd_unchecked);
    let news = news.map_err(failed)?;
    loop {
        if let Some(report) = handle.try_wait()? {
            return Ok(report);
        }
        news.readable().await.map_err(failed)?;
        _ = news.try_io(|| Err::<(), _>(io::ErrorKind::WouldBlock.into()));
    }
}

/// A command's input and output as one stream. Dropping it kills a command that is not held.
#[derive(Debug)]
pub struct Connection {
    input: Option<Writer>,
    output: Reader,
    pub(super) handle: Arc<Handle>,
}

impl Connection {
    pub(super) fn new(process: Process) -> Result<Self> {
        let input = process.stdin.map(Writer::new).transpose()?;
        // Nobody reads its errors, and a full pipe would stop it.
        process.handle.leave(&process.stderr.iter().map(AsFd::as_fd).collect::<Vec<_>>());
        Ok(Self { input, output: Reader::new(process.stdout)?, handle: process.handle.into() })
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.output).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.input.as_ref().ok_or(io::ErrorKind::BrokenPipe)?.poll_write(cx, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.input = None;
        Poll::Ready(Ok(()))
    }
}
