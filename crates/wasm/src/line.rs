//! The line between a guest and its caller: output one way, and interrupts the other.

use std::io;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll};

use bulkhead_plan::code::Bundle;
use bulkhead_plan::report::Reason;
use bulkhead_plan::sync::lock;
use bytes::Bytes;
use tokio::io::AsyncWrite;
use tokio::sync::Notify;
use wasmtime_wasi::cli::{IsTerminal, StdoutStream};
use wasmtime_wasi::p2::{OutputStream, Pollable, StreamError, StreamResult};

use crate::limits::Stop;

/// The most that a guest writes in one call.
const CHUNK: usize = 64 << 10;

/// Something that a guest gives out while it runs.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Output<'a> {
    /// Bytes of standard output.
    Stdout(&'a [u8]),
    /// Bytes of standard error.
    Stderr(&'a [u8]),
    /// A rich result.
    Display(&'a Bundle),
}

/// Takes a guest's output, on the guest's thread. An error ends the guest, as `SIGPIPE` would.
pub trait Sink: FnMut(Output<'_>) -> io::Result<()> + Send + 'static {}

impl<F: FnMut(Output<'_>) -> io::Result<()> + Send + 'static> Sink for F {}

/// Interrupts a session's code from another thread, as Ctrl-C would.
#[derive(Clone)]
pub struct Interrupter(pub(crate) Arc<Line>);

impl Interrupter {
    /// Interrupts the code that is running, or else the next.
    pub fn interrupt(&self) {
        self.0.interrupt();
    }

    /// Takes back an interrupt that no code has met.
    pub fn withdraw(&self) {
        self.0.take_interrupt();
    }
}

pub(crate) struct Line {
    meter: Mutex<Meter>,
    interrupted: AtomicBool,
    /// Wakes a guest that waits for a timer.
    pub bell: Notify,
    /// Tells the caller's side that the output limit was passed.
    pub flooded: Notify,
}

struct Meter {
    sink: Box<dyn Sink>,
    room: Option<u64>,
    /// Whether a limit interrupts the guest before it ends it.
    gentle: bool,
    passed: Option<Reason>,
}

impl Line {
    pub fn new(sink: impl Sink) -> Arc<Self> {
        let meter = Meter { sink: Box::new(sink), room: None, gentle: false, passed: None };
        let (interrupted, bell, flooded) = Default::default();
        Arc::new(Self { meter: Mutex::new(meter), interrupted, bell, flooded })
    }

    fn meter(&self) -> MutexGuard<'_, Meter> {
        lock(&self.meter)
    }

    /// Starts the count for one run.
    pub fn begin(&self, room: Option<u64>, gentle: bool) {
        let mut meter = self.meter();
        (meter.room, meter.gentle, meter.passed) = (room, gentle, None);
    }

    /// The first limit that this run has passed.
    pub fn passed(&self) -> Option<Reason> {
        self.meter().passed
    }

    pub fn pass(&self, limit: Reason) {
        self.meter().passed.get_or_insert(limit);
        self.interrupt();
    }

    fn interrupt(&self) {
        self.interrupted.store(true, Ordering::Relaxed);
        self.bell.notify_one();
    }

    pub fn take_interrupt(&self) -> bool {
        self.interrupted.swap(false, Ordering::Relaxed)
    }

    pub fn display(&self, bundle: &Bundle) -> wasmtime::Result<()> {
        (self.meter().sink)(Output::Display(bundle)).map_err(|_| Stop(Reason::Signal).into())
    }

    /// Delivers as much as the limit has room for.
    pub fn write(&self, stderr: bool, bytes: &[u8]) -> wasmtime::Result<()> {
        let mut meter = self.meter();
        let fits = meter.room.map_or(bytes.len(), |room| room.min(bytes.len() as u64) as usize);
        meter.room = meter.room.map(|room| room - fits as u64);
        if fits > 0 {
            let stream = if stderr { Output::Stderr } else { Output::Stdout };
            (meter.sink)(stream(&bytes[..fits])).map_err(|_| Stop(Reason::Signal))?;
        }
        if fits < bytes.len() && !meter.gentle {
            return Err(Stop(Reason::OutputLimit).into());
        }
        if fits < bytes.len() && meter.passed.is_none() {
            drop(meter);
            self.pass(Reason::OutputLimit);
            self.flooded.notify_one();
        }
        Ok(())
    }
}

/// Standard output or error, for WASI.
#[derive(Clone)]
pub(crate) struct Stream {
    pub line: Arc<Line>,
    pub stderr: bool,
}

impl IsTerminal for Stream {
    fn is_terminal(&self) -> bool {
        false
    }
}

impl StdoutStream for Stream {
    fn p2_stream(&self) -> Box<dyn OutputStream> {
        Box::new(self.clone())
    }

    fn async_stream(&self) -> Box<dyn AsyncWrite + Send + Sync> {
        Box::new(self.clone())
    }
}

impl OutputStream for Stream {
    fn write(&mut self, bytes: Bytes) -> StreamResult<()> {
        self.line.write(self.stderr, &bytes).map_err(StreamError::Trap)
    }

    fn flush(&mut self) -> StreamResult<()> {
        Ok(())
    }

    fn check_write(&mut self) -> StreamResult<usize> {
        Ok(CHUNK)
    }
}

#[wasmtime_wasi::async_trait]
impl Pollable for Stream {
    async fn ready(&mut self) {}
}

impl AsyncWrite for Stream {
    fn poll_write(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = self.line.write(self.stderr, bytes);
        Poll::Ready(written.map(|()| bytes.len()).map_err(|_| io::ErrorKind::BrokenPipe.into()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
