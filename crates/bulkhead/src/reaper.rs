//! The job of a container's first process. Keepers are orphans, so they become its children, and
//! a server that collected them itself would also take the statuses of its own children.

use std::process::{Command, ExitCode};
use std::{env, io};

use bulkhead_sys::signal::Signals;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, wait};

use crate::error::Error;

/// Runs this command line in a child, passes signals on to it, and collects every process that
/// ends. Returns the child's status.
pub fn run_again_beneath() -> Result<ExitCode, Error> {
    attend().map_err(|cause| Error::new(format!("cannot act as the container's init: {cause}")))
}

fn attend() -> io::Result<ExitCode> {
    let child = Command::new(env::current_exe()?).args(env::args_os().skip(1)).spawn()?;
    let child = Pid::from_child(&child);
    // Only now, since the child would inherit the mask.
    let signals = Signals::of([Signal::CHILD, Signal::TERM, Signal::INT, Signal::HUP]);
    signals.block();
    let signals = signals.listen()?;
    loop {
        while let Some((pid, status)) = wait(WaitOptions::NOHANG)? {
            if pid == child {
                let code = status.exit_status().or(status.terminating_signal().map(|it| 128 + it));
                return Ok(code.map_or(ExitCode::FAILURE, |code| ExitCode::from(code as u8)));
            }
        }
        retry_on_intr(|| poll(&mut [PollFd::new(&signals, PollFlags::IN)], None))?;
        while let Some(received) = signals.next() {
            if received.signal != Signal::CHILD && !received.from_terminal {
                _ = kill_process(child, received.signal);
            }
        }
    }
}
