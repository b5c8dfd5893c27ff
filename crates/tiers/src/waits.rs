//! One `poll` over descriptors that each have a name.

use std::io;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;

pub struct Waits<'a, Name> {
    names: Vec<Name>,
    fds: Vec<PollFd<'a>>,
}

impl<Name> Default for Waits<'_, Name> {
    fn default() -> Self {
        Self { names: Vec::new(), fds: Vec::new() }
    }
}

impl<'a, Name> Waits<'a, Name> {
    pub fn add(&mut self, name: Name, fd: BorrowedFd<'a>, flags: PollFlags) {
        self.names.push(name);
        self.fds.push(PollFd::from_borrowed_fd(fd, flags));
    }

    pub fn input(&mut self, name: Name, fd: BorrowedFd<'a>) {
        self.add(name, fd, PollFlags::IN);
    }

    /// Those that are ready, in the order in which they were added.
    pub fn wait(mut self, timeout: Option<Duration>) -> io::Result<Vec<(Name, PollFlags)>> {
        let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
        retry_on_intr(|| poll(&mut self.fds, timeout.as_ref()))?;
        let events = self.fds.iter().map(PollFd::revents);
        Ok(self.names.into_iter().zip(events).filter(|(_, events)| !events.is_empty()).collect())
    }
}
