//! Runs commands in a long-lived sandbox. The caller relays its own streams, as for a run, and the
//! keeper stands where init would.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use bulkhead_jail::{Control, Job, Notice};
use bulkhead_plan::Report;

use super::Kept;
use super::protocol::{Launch, Peer, Reply, Request, unexpected};
use crate::Command;
use crate::attach::{self, Link};
use crate::error::Result;
use crate::sandbox::LONG_RUN;
use crate::watch::Watch;

impl Kept {
    /// Runs a command to its end, and relays its input and output. What it leaves running goes on,
    /// but if this process dies first, the command and all its descendants are killed.
    pub fn run(&self, command: Command) -> Result<Report> {
        let (keeper, Reply::Writable(writable), _) = self.keeper(&Request::Prepare)? else {
            return Err(unexpected());
        };
        let watch = Watch::begin(writable.into_iter().map(Into::into).collect());
        let (mut report, wrote) = relay(keeper, &command)?;
        let long = u128::from(report.usage.wall_ms) > LONG_RUN.as_millis();
        watch.end(wrote || long).add_to(&mut report);
        Ok(*report)
    }

    /// Starts a command in the background, with no input, and its output going to
    /// [`Kept::output`]. Returns its number, or its report if it could not start.
    pub fn spawn(&self, command: &Command) -> Result<Result<u32, Box<Report>>> {
        // A request that starts something must not be one that is asked again.
        let (keeper, ..) = self.keeper(&Request::Prepare)?;
        match keeper.ask(&Request::Spawn(Launch::of(command)))? {
            Reply::Started(id) => Ok(Ok(id)),
            Reply::Ended { report, .. } => Ok(Err(report)),
            _ => Err(unexpected()),
        }
    }
}

/// Has `keeper` run a command. Returns its report, and whether it wrote to a disk.
pub(super) fn relay(keeper: Peer, command: &Command) -> Result<(Box<Report>, bool)> {
    let mut link = Remote { keeper, command, end: None };
    attach::run(&mut link, None, command, Job::default())?;
    link.end.ok_or_else(unexpected)
}

struct Remote<'a> {
    keeper: Peer,
    command: &'a Command,
    /// The report, and whether the job wrote to a disk.
    end: Option<(Box<Report>, bool)>,
}

impl Link for Remote<'_> {
    fn open_terminal(&mut self) -> Result<[OwnedFd; 2]> {
        self.keeper.tell(&Request::OpenTerminal, &[])?;
        self.keeper.reply()?.1.try_into().map_err(|_| unexpected())
    }

    fn start(&mut self, job: Job, fds: &[OwnedFd]) -> Result<()> {
        let fds: Vec<_> = fds.iter().map(AsFd::as_fd).collect();
        self.keeper.tell(&Request::Run(Launch::of(self.command), job), &fds)
    }

    fn control(&mut self, _: u32, control: Control) -> Result<()> {
        // A keeper that has gone is no error here: its last message says more.
        _ = self.keeper.tell(&Request::Control(control), &[]);
        Ok(())
    }

    fn receive(&mut self) -> Result<Notice> {
        match self.keeper.reply()?.0 {
            Reply::Stopped(signal) => Ok(Notice::Stopped(0, signal)),
            Reply::Ended { ending, report, wrote } => {
                self.end = Some((report, wrote));
                Ok(Notice::Ended(0, ending))
            }
            _ => Err(unexpected()),
        }
    }

    fn callers(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }

    fn attend(&mut self) -> Result<()> {
        Ok(())
    }

    fn tick(&mut self) -> Option<Duration> {
        None
    }

    fn adopt(&mut self, pipes: Vec<OwnedFd>) {
        if !pipes.is_empty() {
            _ = self
                .keeper
                .tell(&Request::Adopt, &pipes.iter().map(AsFd::as_fd).collect::<Vec<_>>());
        }
    }
}

impl AsFd for Remote<'_> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.keeper.as_fd()
    }
}
