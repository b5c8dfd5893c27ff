//! Turns how a command ended, and what the cgroups counted, into a status and notes for the user.

use std::ffi::OsStr;
use std::io;
use std::time::Duration;

use bulkhead_jail::{Counters, Ending};
use bulkhead_plan::Limits;
use bulkhead_plan::report::{Exit, Reason};
use rustix::io::Errno;

use crate::error::shown;
use crate::steward::Overrun;

/// What a shell exits with when its own child was killed.
const KILLED: u8 = 137;
/// Less waiting than this, or than a quarter of the run, is not worth a line.
const NOTICEABLE: Duration = Duration::from_secs(1);

pub const TRACING_NOTE: &str = "tracing (ptrace) was refused; --allow-tracing permits it inside";

/// One command's end, with the counts from before and after it.
pub struct Outcome<'a> {
    pub program: &'a OsStr,
    pub ending: Ending,
    pub limits: &'a Limits,
    /// The time limit that the command had.
    pub timeout: Option<Duration>,
    pub overrun: Option<Overrun>,
    pub wall: Duration,
    pub before: Counters,
    pub after: Counters,
}

impl Outcome<'_> {
    fn lacked_memory(&self) -> bool {
        self.after.oom_kills > self.before.oom_kills
    }

    pub fn exit(&self) -> Exit {
        let mut exit = match self.ending {
            Ending::Exited(code) => Exit::exited(code),
            Ending::Signal(number) => Exit::signal(number),
            Ending::Timeout => Exit::TIMEOUT,
            Ending::NotFound => Exit::NOT_FOUND,
            Ending::NotExecuted(_) => Exit::CANNOT_EXECUTE,
            _ => Exit::SETUP_FAILED,
        };
        if exit.code == KILLED && self.lacked_memory() {
            exit.reason = Reason::OutOfMemory;
        }
        if self.overrun.is_some() {
            (exit.code, exit.reason) = (KILLED, Reason::OutOfDisk);
        }
        exit
    }

    pub fn notes(&self) -> impl Iterator<Item = String> {
        let disk = self.overrun.map(|overrun| overrun.to_string());
        [self.start(), disk, self.memory(), self.processes(), self.cpu()].into_iter().flatten()
    }

    fn start(&self) -> Option<String> {
        let program = shown(self.program);
        let cause = io::Error::from_raw_os_error;
        Some(match self.ending {
            Ending::Timeout => format!(
                "the time limit of {:?} ended the command; --timeout sets it",
                self.timeout?
            ),
            Ending::NotFound => format!(
                "{program}: not found in the sandbox; if the host has it, grant its folder with --mount"
            ),
            Ending::NotExecuted(errno) if errno == Errno::NOENT.raw_os_error() => format!(
                "cannot execute {program}: its interpreter is not in the sandbox; grant that with --mount"
            ),
            Ending::NotExecuted(errno) => format!("cannot execute {program}: {}", cause(errno)),
            Ending::NoFolder(errno) => {
                format!("cannot enter the working directory: {}", cause(errno))
            }
            _ => return None,
        })
    }

    fn memory(&self) -> Option<String> {
        let victim =
            if self.exit().reason == Reason::OutOfMemory { "the command" } else { "a process" };
        let limit = self.limits.memory.filter(|_| self.lacked_memory())? >> 20;
        Some(format!(
            "the memory limit of {limit} MiB killed {victim}; raise it with --memory, or use --profile dev"
        ))
    }

    fn processes(&self) -> Option<String> {
        let limit =
            self.limits.pids.filter(|_| self.after.refused_forks > self.before.refused_forks)?;
        Some(format!(
            "the limit of {limit} processes and threads was reached; raise it with --pids"
        ))
    }

    fn cpu(&self) -> Option<String> {
        // Each core that waits adds to the count.
        let waited = self.after.throttled.saturating_sub(self.before.throttled).min(self.wall);
        let share = self.limits.millicpus.filter(|_| waited >= NOTICEABLE.max(self.wall / 4))?;
        Some(format!(
            "the limit of {} CPU slowed the command for {:.1} of its {:.1} s; raise it with --cpus, \
             or use --profile dev",
            f64::from(share) / 1000.0,
            waited.as_secs_f64(),
            self.wall.as_secs_f64()
        ))
    }
}
