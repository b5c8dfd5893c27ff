//! A TCP socket that ends in a reset unless it was finished, so no failure can look like an end.

use std::cell::Cell;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, Shutdown, sockopt};
use tokio::io::{Interest, ReadBuf};
use tokio::net::TcpStream;

use crate::limits;

pub struct Stream {
    socket: TcpStream,
    finished: Cell<bool>,
    /// The kernel reports a reset once. If a write took that report, a read would see a clean end.
    was_reset: Cell<bool>,
}

impl Stream {
    /// Takes a non-blocking socket.
    pub fn new(socket: OwnedFd) -> io::Result<Self> {
        let socket = TcpStream::from_std(socket.into())?;
        Ok(Self { socket, finished: false.into(), was_reset: false.into() })
    }

    /// Connects a non-blocking socket.
    pub async fn connect(socket: OwnedFd, address: SocketAddr) -> io::Result<Self> {
        sockopt::set_tcp_nodelay(&socket, true)?;
        // Calling again gives the state of the handshake, which on loopback is already over.
        let advance = |socket: BorrowedFd| match net::connect(socket, &address) {
            Err(Errno::INPROGRESS | Errno::ALREADY) => Err(Errno::AGAIN),
            Err(Errno::ISCONN) => Ok(()),
            other => other,
        };
        match advance(socket.as_fd()) {
            Ok(()) | Err(Errno::AGAIN) => {}
            Err(errno) => return Err(errno.into()),
        }
        let stream = Self::new(socket)?;
        stream.write_with(advance).await?;
        Ok(stream)
    }

    /// Runs a reading call once there is something to read.
    pub async fn read_with(
        &self,
        mut call: impl FnMut(BorrowedFd) -> Result<usize, Errno>,
    ) -> io::Result<usize> {
        match self.socket.async_io(Interest::READABLE, || Ok(call(self.socket.as_fd())?)).await {
            Ok(0) if self.was_reset.get() => Err(Errno::CONNRESET.into()),
            other => other,
        }
    }

    /// Runs a writing call, and again when there is room if there was none.
    pub async fn write_with<T>(
        &self,
        mut call: impl FnMut(BorrowedFd) -> Result<T, Errno>,
    ) -> io::Result<T> {
        let mut call = || {
            let result = call(self.socket.as_fd());
            // `EPIPE` means that the peer had ended its stream cleanly before it went away.
            if !matches!(result, Ok(_) | Err(Errno::AGAIN | Errno::PIPE)) {
                self.was_reset.set(true);
            }
            result
        };
        match call() {
            Err(Errno::AGAIN) => self.socket.async_io(Interest::WRITABLE, || Ok(call()?)).await,
            other => Ok(other?),
        }
    }

    /// Appends what has arrived to `buffer`, and returns how much. Zero is the end of the stream.
    pub async fn fill(&self, buffer: &mut Vec<u8>) -> io::Result<usize> {
        if buffer.is_empty() {
            *buffer = Vec::new();
        }
        let count = self.read_with(|socket| {
            buffer.reserve_exact(limits::BUFFER_BYTES);
            let result = net::recv(socket, spare_capacity(buffer), RecvFlags::empty());
            // An idle connection holds no memory.
            if buffer.is_empty() {
                *buffer = Vec::new();
            }
            Ok(result?.0)
        });
        let count = count.await?;
        if (1..limits::BUFFER_BYTES).contains(&count) {
            self.note_drained();
        }
        Ok(count)
    }

    /// After a short read, this saves the call that would find nothing more.
    fn note_drained(&self) {
        let drained = || Err::<(), _>(io::ErrorKind::WouldBlock.into());
        let _ = self.socket.try_io(Interest::READABLE, drained);
    }

    pub async fn send(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let sent = self.write_with(|socket| net::send(socket, bytes, SendFlags::NOSIGNAL));
            bytes = &bytes[sent.await?..];
        }
        Ok(())
    }

    /// Reads what has arrived, and returns how much. Zero is the end of the stream.
    pub fn poll_receive(
        &self,
        context: &mut Context,
        out: &mut ReadBuf,
    ) -> Poll<io::Result<usize>> {
        loop {
            ready!(self.socket.poll_read_ready(context))?;
            return Poll::Ready(match self.socket.try_read_buf(out) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
                Ok(0) if self.was_reset.get() => Err(Errno::CONNRESET.into()),
                Ok(count) if out.remaining() > 0 && count > 0 => {
                    self.note_drained();
                    Ok(count)
                }
                outcome => outcome,
            });
        }
    }

    pub fn poll_send(&self, context: &mut Context, parts: &[IoSlice]) -> Poll<io::Result<usize>> {
        loop {
            ready!(self.socket.poll_write_ready(context))?;
            match self.socket.try_write_vectored(parts) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                    self.was_reset.set(true);
                    return Poll::Ready(Err(error));
                }
                outcome => return Poll::Ready(outcome),
            }
        }
    }

    /// Ends the sending half cleanly.
    pub fn finish(&self) {
        self.finished.set(true);
        // This fails only if the peer is gone, which the reading half finds out.
        let _ = net::shutdown(&self.socket, Shutdown::Write);
    }

    /// Keeps the kernel from growing the buffers that bytes from here to `to` wait in.
    pub fn narrow(&self, to: &Self) {
        // Setting these cannot fail on a TCP socket.
        let _ = sockopt::set_socket_recv_buffer_size(&self.socket, limits::NARROW_BYTES);
        let _ = sockopt::set_socket_send_buffer_size(&to.socket, limits::NARROW_BYTES);
    }

    /// Makes the end a reset even if the sending half was finished.
    pub fn abort(&self) {
        self.finished.set(false);
    }

    /// Waits until the connection breaks.
    pub async fn broken(&self) {
        let _ = self.socket.ready(Interest::ERROR).await;
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if !self.finished.get() {
            reset_on_close(&self.socket);
        }
    }
}

pub fn reset_on_close(socket: impl AsFd) {
    // Setting this cannot fail on a TCP socket.
    let _ = sockopt::set_socket_linger(socket, Some(Duration::ZERO));
}
