//! Runs one command for a caller in another sandbox. The caller relays its own streams, as for
//! `exec`, and speaks the few words of a keeper's protocol that this takes.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use bulkhead_jail::{Ending, Notice, Stream};
use bulkhead_plan::Report;
use rustix::fs::{FileType, fstat};

use super::protocol::{Peer, Reply, Request, connect};
use crate::attach::{Link, input, wait};
use crate::error::{Error, Result, Step};
use crate::init::Init;
use crate::sandbox::KILLED;
use crate::{Command, Sandbox};

const PATIENCE: Duration = Duration::from_secs(60);

/// Runs a command in the sandbox that [`run_for`] holds at the other end of `stream`.
pub fn run_through(stream: UnixStream, command: &Command) -> Result<Report> {
    super::exec::relay(Peer::new(stream), command).map(|(report, _)| *report)
}

/// Runs the command that `caller` sends, by default in `folder`, and ends the sandbox with it or
/// when `caller` leaves. Nothing that `caller` sends is trusted.
pub fn run_for(caller: UnixStream, mut sandbox: Sandbox, folder: Option<&Path>) {
    let caller = Peer::new(caller);
    // A caller that stalls within a message must not keep us from the sandbox's chores.
    _ = caller.be_impatient(Some(PATIENCE));
    let ending = serve(&caller, &mut sandbox, folder);
    let reply = match (ending, sandbox.finish()) {
        (Ok(ending), Ok(report)) => Reply::Ended { ending, report: report.into(), wrote: true },
        (Err(error), _) | (_, Err(error)) => Reply::Refused(error.to_string()),
    };
    _ = caller.send(&reply, &[]);
}

fn serve(caller: &Peer, sandbox: &mut Sandbox, folder: Option<&Path>) -> Result<Ending> {
    let mut slave = None;
    let (launch, streams, mut fds) = loop {
        match caller.receive().step("hear from the caller")? {
            (Request::OpenTerminal, _) if slave.is_none() => {
                let ends = sandbox.init.open_terminal()?;
                caller.send(&Reply::Terminal, &ends.each_ref().map(AsFd::as_fd)).step("answer")?;
                slave = ends.into_iter().nth(1);
            }
            (Request::Run(launch, streams), fds) => break (launch, streams, fds),
            _ => return Err(bad_request()),
        }
    };
    // Only pipes pass from one sandbox to the other. The terminal is our own copy.
    let has_terminal = streams.stdio.contains(&Stream::Terminal);
    let pipes = fds.split_off(usize::from(has_terminal).min(fds.len()));
    let is_pipe =
        |fd: &OwnedFd| fstat(fd).is_ok_and(|it| FileType::from_raw_mode(it.st_mode).is_fifo());
    drop(fds);
    if has_terminal != slave.is_some() || pipes.len() > 3 || !pipes.iter().all(is_pipe) {
        return Err(bad_request());
    }
    let mut command = launch.command(None).last();
    command.folder = command.folder.or(folder.map(Into::into));
    let (mut job, begun) = sandbox.admit(&command)?;
    connect(&mut job, streams);
    let id = job.id;
    sandbox.init.start(job, &slave.into_iter().chain(pipes).collect::<Vec<_>>())?;

    let ending = follow(caller, &mut sandbox.init, id);
    let plain = *ending.as_ref().unwrap_or(&KILLED);
    let (exit, notes) = sandbox.conclude(&begun, ending, true)?;
    sandbox.report.exit = exit;
    sandbox.report.notes.extend(notes);
    Ok(plain)
}

fn follow(caller: &Peer, init: &mut Init, id: u32) -> Result<Ending> {
    loop {
        let timeout = init.tick();
        let waits = [init.as_fd(), caller.as_fd()].into_iter().chain(init.callers());
        let ready = wait(waits.map(input), timeout)?;
        if ready[2..].contains(&true) {
            init.attend()?;
        }
        if ready[0] {
            match init.receive()? {
                Notice::Ended(_, ending) => {
                    init.ending = true;
                    return Ok(ending);
                }
                Notice::Stopped(_, signal) => _ = caller.send(&Reply::Stopped(signal), &[]),
                _ => {}
            }
        } else if ready[1] {
            match caller.receive() {
                Ok((Request::Control(control), _)) => init.control(id, control)?,
                _ => return Ok(KILLED),
            }
        }
    }
}

fn bad_request() -> Error {
    Error::Refused("a bad request".into())
}
