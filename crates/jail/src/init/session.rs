//! The leader of a terminal's session: a copy of init that stands where a login shell would.
//!
//! A command that led its own session would be an orphaned process group, on which the kernel
//! ignores Ctrl-Z. The leader takes init's requests for the one job, and sends its notices.

use std::os::fd::OwnedFd;

use bulkhead_sys::signal::Signals;
use rustix::process::{Signal, WaitOptions, ioctl_tiocsctty, setsid, waitpid};
use rustix::termios::{tcgetpgrp, tcsetpgrp};

use super::{command, ready};
use crate::channel::Channel;
use crate::error::{Result, Step};
use crate::message::{Control, Notice, Request};

pub(super) fn main(channel: OwnedFd) -> u8 {
    u8::from(lead(&channel.into()).is_err())
}

fn lead(init: &Channel) -> Result<()> {
    let tell = |notice| init.send(&notice, &[]).step("tell init");
    let (Request::Start(job), mut pipes) = init.receive().step("receive the job")? else {
        return Ok(());
    };
    let terminal = pipes.remove(0);
    let leader = setsid().step("start a session")?;
    ioctl_tiocsctty(&terminal).step("take the terminal")?;
    let signals = Signals::of([Signal::CHILD, Signal::HUP]).listen().step("listen for signals")?;
    let pid = match command::start(&job, Some(&terminal), &pipes) {
        Ok(pid) => pid,
        Err(ending) => return tell(Notice::Ended(job.id, ending)),
    };
    drop(pipes);

    // The group that the foreground goes back to, after we have held it.
    let mut front = pid;
    let mut told_of_stop = false;
    loop {
        if ready(&[Some(init), Some(&signals)], None)?[0]
            && let (Request::Control(_, control), _) = init.receive().step("hear from init")?
        {
            if let Control::Resume { foreground } = control {
                front = tcgetpgrp(&terminal).ok().filter(|group| *group != leader).unwrap_or(front);
                _ = tcsetpgrp(&terminal, if foreground { front } else { leader });
                told_of_stop = false;
            }
            command::control(pid, control);
        }
        while let Some(received) = signals.next() {
            if received.signal == Signal::HUP {
                command::control(pid, Control::SignalGroup(Signal::HUP.as_raw()));
            }
        }
        let options = WaitOptions::NOHANG | WaitOptions::UNTRACED;
        let Some((_, status)) = waitpid(Some(pid), options).step("wait")? else { continue };
        if let Some(ending) = command::ending(status) {
            return tell(Notice::Ended(job.id, ending));
        }
        if let Some(signal) = status.stopping_signal().filter(|_| !told_of_stop) {
            told_of_stop = true;
            tell(Notice::Stopped(job.id, signal))?;
        }
    }
}
