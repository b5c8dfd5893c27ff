//! A byte stream that may be wrapped in TLS, for the connections that cannot be spliced.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};

use crate::connection::Connection;
use crate::limits;
use crate::stream::Stream;

pub trait Io: AsyncRead + AsyncWrite + Unpin {}
impl<T: AsyncRead + AsyncWrite + Unpin> Io for T {}

/// A stream that can be looked into before it is read. Dropping it before its shutdown resets it.
pub struct Link {
    io: Box<dyn Io>,
    /// Received, and not yet read.
    pub pending: BytesMut,
}

impl Link {
    fn new(io: impl Io + 'static) -> Self {
        Self { io: Box::new(io), pending: BytesMut::new() }
    }

    /// The clear text of a TLS session.
    pub fn tls(session: impl Io + 'static) -> Self {
        Self::new(Records { session: Box::new(session), failure: None })
    }

    /// The sandbox's end of a connection.
    pub fn inside(stream: Rc<Stream>) -> Self {
        Self::new(Wire { stream, outbound: None })
    }

    /// The other end, on which the connection's bytes are counted.
    pub fn outside(stream: Rc<Stream>, connection: &Rc<Connection>) -> Self {
        Self::new(Wire { stream, outbound: Some(connection.clone()) })
    }

    /// Reads more into `pending`, and returns false at the end of the stream.
    pub fn poll_fill(&mut self, context: &mut Context<'_>) -> Poll<io::Result<bool>> {
        self.pending.reserve(limits::LINK_BYTES);
        let outcome = pin!(self.io.read_buf(&mut self.pending)).poll(context);
        // An idle connection holds no memory.
        if self.pending.is_empty() {
            self.pending = BytesMut::new();
        }
        outcome.map_ok(|count| count > 0)
    }

    pub async fn fill(&mut self) -> io::Result<bool> {
        poll_fn(|context| self.poll_fill(context)).await
    }

    /// The next `count` bytes, which stay unread.
    pub async fn peek(&mut self, count: usize) -> io::Result<&[u8]> {
        while self.pending.len() < count {
            if !self.fill().await? {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(&self.pending[..count])
    }

    /// Reads just `count` bytes.
    pub async fn next(&mut self, count: usize) -> io::Result<BytesMut> {
        self.peek(count).await?;
        Ok(self.pending.split_to(count))
    }

    /// Carries bytes both ways until both have ended.
    pub async fn relay(mut self, mut other: Self) -> io::Result<()> {
        let size = 2 * limits::BUFFER_BYTES;
        tokio::io::copy_bidirectional_with_sizes(&mut self, &mut other, size, size).await.map(drop)
    }
}

impl AsyncRead for Link {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.pending.is_empty() {
            // rustls asks for 4 KiB at a time.
            if out.remaining() >= limits::LINK_BYTES {
                return Pin::new(&mut self.io).poll_read(context, out);
            }
            ready!(self.poll_fill(context))?;
        }
        let count = self.pending.len().min(out.remaining());
        out.put_slice(&self.pending[..count]);
        self.pending.advance(count);
        Poll::Ready(Ok(()))
    }
}

/// Implements `AsyncWrite` by way of a field.
macro_rules! write_through {
    ($type:ty, $field:ident) => {
        impl tokio::io::AsyncWrite for $type {
            fn poll_write(
                mut self: Pin<&mut Self>,
                context: &mut Context<'_>,
                bytes: &[u8],
            ) -> Poll<io::Result<usize>> {
                Pin::new(&mut self.$field).poll_write(context, bytes)
            }

            fn poll_write_vectored(
                mut self: Pin<&mut Self>,
                context: &mut Context<'_>,
                parts: &[io::IoSlice<'_>],
            ) -> Poll<io::Result<usize>> {
                Pin::new(&mut self.$field).poll_write_vectored(context, parts)
            }

            fn is_write_vectored(&self) -> bool {
                true
            }

            fn poll_flush(
                mut self: Pin<&mut Self>,
                context: &mut Context<'_>,
            ) -> Poll<io::Result<()>> {
                Pin::new(&mut self.$field).poll_flush(context)
            }

            fn poll_shutdown(
                mut self: Pin<&mut Self>,
                context: &mut Context<'_>,
            ) -> Poll<io::Result<()>> {
                Pin::new(&mut self.$field).poll_shutdown(context)
            }
        }
    };
}
pub(crate) use write_through;
write_through!(Link, io);

/// Writes bytes, and does not leave them in a buffer of TLS.
pub async fn send(to: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> io::Result<()> {
    to.write_all(bytes).await?;
    to.flush().await
}

/// TLS yields a record at a time, and each would be written on with a call of its own. This reads
/// all that have arrived.
struct Records {
    session: Box<dyn Io>,
    /// Came after some bytes, which were handed out first.
    failure: Option<io::Error>,
}

write_through!(Records, session);

impl AsyncRead for Records {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let start = out.filled().len();
        loop {
            let before = out.filled().len();
            let outcome = match self.failure.take() {
                Some(error) => Poll::Ready(Err(error)),
                None => Pin::new(&mut self.session).poll_read(context, out),
            };
            match outcome {
                Poll::Ready(Ok(())) if out.filled().len() > before && out.remaining() > 0 => {
                    continue;
                }
                // Many peers close without TLS's own goodbye. A reset is still an error.
                Poll::Ready(Err(error)) if error.kind() == io::ErrorKind::UnexpectedEof => {}
                Poll::Ready(Err(error)) if before > start => self.failure = Some(error),
                Poll::Pending if before > start => {}
                outcome => return outcome,
            }
            return Poll::Ready(Ok(()));
        }
    }
}

struct Wire {
    stream: Rc<Stream>,
    outbound: Option<Rc<Connection>>,
}

impl AsyncRead for Wire {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let count = ready!(self.stream.poll_receive(context, out))?;
        if let Some(connection) = &self.outbound {
            connection.count(false, count);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Wire {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let count = ready!(self.stream.poll_send(context, parts))?;
        if let Some(connection) = &self.outbound {
            connection.count(true, count);
        }
        Poll::Ready(Ok(count))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream.finish();
        self.outbound.iter().for_each(|connection| connection.upload_done());
        Poll::Ready(Ok(()))
    }
}
