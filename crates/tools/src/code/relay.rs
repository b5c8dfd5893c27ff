//! Serves a context to another process.

use std::io::BufReader;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, mpsc};
use std::thread;
use std::time::Duration;

use bulkhead_plan::sync::lock;

use super::{About, Context, Interrupter};
use crate::wire::{self, Reply, Request};

/// A caller that reads nothing for this long counts as gone.
const STALLED: Duration = Duration::from_secs(60);

/// A context that callers take turns on.
pub struct Shared {
    context: Mutex<Context>,
    interrupter: Interrupter,
    about: About,
}

impl Shared {
    pub fn new(context: Context, origin: Option<String>) -> Self {
        let about = About { origin, ..context.about().clone() };
        Self { interrupter: context.interrupter(), context: Mutex::new(context), about }
    }

    /// Waits for a turn.
    pub fn context(&self) -> MutexGuard<'_, Context> {
        lock(&self.context)
    }

    /// Serves one caller until it leaves. `on_leaving` is for one that leaves a cell running, and
    /// `on_end` comes before the reply that says that the context has ended.
    pub fn serve(
        &self,
        mut caller: BufReader<&UnixStream>,
        on_leaving: fn(&Interrupter),
        on_end: impl Fn(),
    ) {
        let stream = *caller.get_ref();
        _ = stream.set_write_timeout(Some(STALLED));
        let say = |reply: &Reply| {
            if wire::send(stream, reply).is_err() {
                _ = stream.shutdown(std::net::Shutdown::Both);
            }
        };
        say(&Reply::Ready(self.about.clone()));
        let (running, left) = (&AtomicBool::new(false), &AtomicBool::new(false));
        let (sender, requests) = mpsc::sync_channel(0);
        let listen = move || {
            while let Ok(request) = wire::receive(&mut caller) {
                match request {
                    Request::Interrupt => self.interrupter.interrupt(),
                    // A caller that asks out of turn could no longer be seen to leave.
                    _ if running.load(Ordering::SeqCst) => break,
                    request => _ = sender.send(request),
                }
            }
            left.store(true, Ordering::SeqCst);
            if running.load(Ordering::SeqCst) {
                on_leaving(&self.interrupter);
            }
        };
        thread::scope(|scope| {
            if thread::Builder::new().spawn_scoped(scope, listen).is_err() {
                return;
            }
            for request in requests {
                if matches!(request, Request::Close) && self.context.try_lock().is_err() {
                    self.interrupter.hang_up();
                }
                let mut context = self.context();
                running.store(true, Ordering::SeqCst);
                let reply = match request {
                    Request::Run(_) if left.load(Ordering::SeqCst) => break,
                    Request::Run(cell) => {
                        let outcome = context.run(cell, |output| say(&Reply::Output(output)));
                        outcome.map(|outcome| Reply::Done(outcome.into()))
                    }
                    _ => context.shut().map(Reply::Closed),
                };
                running.store(false, Ordering::SeqCst);
                if !context.is_alive() {
                    on_end();
                }
                say(&reply.unwrap_or_else(|error| Reply::Failed(error.to_string())));
            }
        });
    }
}
