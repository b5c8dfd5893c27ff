//! The worker's replies. Output that comes in a rush is gathered into few messages.

use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};
use std::{process, thread};

use bulkhead_plan::sync::lock;

use crate::code::Output;
use crate::wire::{self, Reply};

const BATCH_BYTES: usize = 48 << 10;
/// Output that follows other output this closely waits this long for more.
const LINGER: Duration = Duration::from_millis(2);

#[derive(Default)]
pub struct Outbox {
    state: Mutex<State>,
    filled: Condvar,
    status: AtomicI32,
}

#[derive(Default)]
struct State {
    bytes: Vec<u8>,
    stderr: bool,
    sent_at: Option<Instant>,
    has_flusher: bool,
}

impl State {
    fn flush(&mut self) {
        if !self.bytes.is_empty() {
            let stream = if self.stderr { Output::Stderr } else { Output::Stdout };
            write(&Reply::Output(stream(std::mem::take(&mut self.bytes))));
            self.sent_at = Some(Instant::now());
        }
    }
}

impl Outbox {
    pub fn start() -> Arc<Self> {
        Arc::default()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub fn write(self: &Arc<Self>, stderr: bool, bytes: &[u8]) {
        let mut state = self.state();
        for part in bytes.chunks(BATCH_BYTES) {
            if state.stderr != stderr {
                state.flush();
            }
            let waiting = !state.bytes.is_empty();
            state.stderr = stderr;
            state.bytes.extend(part);
            let rush = waiting || state.sent_at.is_some_and(|at| at.elapsed() < LINGER);
            if rush && !state.has_flusher {
                let outbox = self.clone();
                state.has_flusher =
                    thread::Builder::new().spawn(move || outbox.flush_late()).is_ok();
            }
            if !rush || !state.has_flusher || state.bytes.len() >= BATCH_BYTES {
                state.flush();
            } else if !waiting {
                self.filled.notify_one();
            }
        }
    }

    fn flush_late(&self) {
        loop {
            drop(self.filled.wait_while(self.state(), |state| state.bytes.is_empty()));
            thread::sleep(LINGER);
            self.state().flush();
        }
    }

    /// Sends a reply, after all earlier output.
    pub fn send(&self, reply: &Reply) {
        if let Reply::Done(outcome) = reply
            && outcome.verdict.fatal
        {
            self.status.store(outcome.verdict.exit.code.into(), Ordering::SeqCst);
        }
        let mut state = self.state();
        state.flush();
        write(reply);
    }

    /// What to exit with when the caller hangs up, as it does on hearing a fatal verdict.
    pub fn parting_status(&self) -> i32 {
        self.status.load(Ordering::SeqCst)
    }
}

fn write(reply: &Reply) {
    if wire::send(std::io::stdout().lock(), reply).is_err() {
        process::exit(0);
    }
}
