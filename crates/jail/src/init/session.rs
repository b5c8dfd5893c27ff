//! The leader of a job's session: a copy of init that stands where a login shell would.
//!
//! A command that led its own session would be an orphaned process group, on which the kernel
//! ignores Ctrl-Z. The leader also adopts the job's orphans, so all of it stays beneath one
//! process.
//!
//! The leader takes init's requests for the one job, and sends its notices.

use std::os::fd::OwnedFd;

use bulkhead_sys::process::start_session;
use bulkhead_sys::signal::Signals;
use rustix::process::{
    Resource, Rlimit, Signal, WaitOptions, ioctl_tiocsctty, set_child_subreaper, setrlimit, wait,
};
use rustix::termios::{tcgetpgrp, tcsetpgrp};

use super::{command, ready};
use crate::channel::Channel;
use crate::error::{Result, Step};
use crate::message::{Control, Notice, Request, Totals};

pub(super) fn main(channel: OwnedFd) -> u8 {
    u8::from(lead(&channel.into()).is_err())
}

fn lead(init: &Channel) -> Result<()> {
    let tell = |notice| init.send(&notice, &[]).step("tell init");
    let (Request::Start(job), mut pipes) = init.receive().step("receive the job")? else {
        return Ok(());
    };
    let terminal = job.has_terminal().then(|| pipes.remove(0));
    let leader = start_session().step("start a session")?;
    match set_child_subreaper(Some(leader)) {
        // Early gVisor leaves every orphan to init.
        Err(rustix::io::Errno::INVAL) => {}
        adopted => adopted.step("adopt orphans")?,
    }
    terminal.iter().try_for_each(ioctl_tiocsctty).step("take the terminal")?;
    if job.no_writes {
        let nothing = Rlimit { current: Some(0), maximum: Some(0) };
        setrlimit(Resource::Fsize, nothing).step("forbid writes")?;
    }
    let signals = Signals::of([Signal::CHILD, Signal::HUP]).listen().step("listen for signals")?;
    let pid = match command::start(&job, terminal.as_ref(), &pipes) {
        Ok(pid) => pid,
        Err(ending) => return tell(Notice::Ended(job.id, ending)),
    };
    drop(pipes);
    if job.tracked {
        tell(Notice::Pid(job.id, pid.as_raw_pid() as u32))?;
        tell(Notice::Started(job.id))?;
    }

    // The group that the foreground goes back to, after we have held it.
    let mut front = pid;
    let mut told_of_stop = false;
    loop {
        if ready(&[Some(init), Some(&signals)], None)?[0]
            && let (Request::Control(_, control), _) = init.receive().step("hear from init")?
        {
            if let (Control::Resume { foreground }, Some(terminal)) = (control, &terminal) {
                front = tcgetpgrp(terminal).ok().filter(|group| *group != leader).unwrap_or(front);
                _ = tcsetpgrp(terminal, if foreground { front } else { leader });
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
        while let Some((child, status)) = wait(options).step("wait")? {
            if child != pid {
                continue;
            }
            if let Some(ending) = command::ending(status) {
                if job.tracked {
                    tell(Notice::Used(job.id, Totals::of_children()))?;
                }
                return tell(Notice::Ended(job.id, ending));
            }
            let untold = terminal.is_some() && !told_of_stop;
            if let Some(signal) = status.stopping_signal().filter(|_| untold) {
                told_of_stop = true;
                tell(Notice::Stopped(job.id, signal))?;
            }
        }
    }
}
