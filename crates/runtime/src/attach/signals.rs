//! The signals of a process that stands in for a command.

use std::os::fd::{AsFd, BorrowedFd};

use bulkhead_sys::signal::{self, Listener, Received, Signals};
use rustix::process::{Signal, kill_current_process_group};

use crate::error::{Result, Step};

const ENDING: [Signal; 7] = [
    Signal::HUP,
    Signal::INT,
    Signal::QUIT,
    Signal::TERM,
    Signal::USR1,
    Signal::USR2,
    Signal::ALARM,
];
const JOB_CONTROL: [Signal; 3] = [Signal::WINCH, Signal::TSTP, Signal::CONT];

/// Takes this thread's signals until it is dropped.
pub struct StandIn {
    listener: Listener,
    mask_before: Signals,
}

impl StandIn {
    pub fn new() -> Result<Self> {
        // A signal that the caller ignores, as under `nohup`, stays ignored.
        let heard = ENDING.into_iter().chain(JOB_CONTROL).filter(|it| !signal::is_ignored(*it));
        let signals = Signals::of(heard);
        let listener = signals.listen().step("listen for signals")?;
        Ok(Self { listener, mask_before: signals.block() })
    }

    pub fn next(&self) -> Option<Received> {
        self.listener.next()
    }

    pub fn told_to_end(&self) -> bool {
        std::iter::from_fn(|| self.next()).any(|received| ENDING.contains(&received.signal))
    }
}

impl AsFd for StandIn {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }
}

impl Drop for StandIn {
    fn drop(&mut self) {
        // These were meant for the command, which has ended.
        while self.next().is_some() {}
        self.mask_before.restore();
    }
}

/// Stops this process, or with `group` its whole pipeline, until it is continued. Returns false
/// if the kernel would not stop it, as in an orphaned process group.
pub fn suspend(signal: Signal, group: bool) -> bool {
    let continued = Signals::of([Signal::CONT]).listen();
    if group && kill_current_process_group(signal).is_ok() {
        signal::let_through(signal);
    } else {
        signal::deliver(signal);
    }
    continued.is_ok_and(|listener| listener.next().is_some())
}
