//! Init's life once it is confined: start jobs, reap, and take everything down.
//!
//! What the sandbox does can cause only a bounded number of notices between two requests, so a
//! suspended supervisor never blocks this loop, and the wall time holds.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::time::Instant;

use bulkhead_sys::fork::Fork;
use bulkhead_sys::process::child_usage;
use bulkhead_sys::signal::{self, Signals};
use bulkhead_sys::{process, seccomp};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use rustix::process::{Pid, Signal, WaitOptions, wait};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};

use super::{command, ready, session};
use crate::channel::{Channel, borrow_all};
use crate::error::{Result, Step};
use crate::message::{Ending, Job, Notice, Request, Totals};

struct Running {
    id: u32,
    last: bool,
    handle: Handle,
}

enum Handle {
    Command(Pid),
    /// A job with a terminal is run by a session leader.
    Leader(Channel),
}

pub(super) struct Server<'a> {
    supervisor: &'a Channel,
    /// Requests for TCP sockets, for published ports.
    sockets: Option<Channel>,
    tracers: Option<seccomp::Listener>,
    told_of_tracer: bool,
    children: signal::Listener,
    oom_score: Option<File>,
    deadline: Option<Instant>,
    jobs: Vec<Running>,
    over: bool,
}

impl<'a> Server<'a> {
    pub fn new(
        supervisor: &'a Channel,
        sockets: Option<Channel>,
        tracers: Option<seccomp::Listener>,
        oom_score: Option<File>,
        deadline: Option<Instant>,
    ) -> Result<Self> {
        let children = Signals::of([Signal::CHILD]).listen().step("listen for children")?;
        let (jobs, told_of_tracer, over) = (Vec::new(), false, false);
        Ok(Self {
            supervisor,
            sockets,
            tracers,
            told_of_tracer,
            children,
            oom_score,
            deadline,
            jobs,
            over,
        })
    }

    pub fn run(mut self) -> Result<()> {
        while !self.over {
            self.turn()?;
        }
        while wait(WaitOptions::empty()).err() != Some(Errno::CHILD) {}
        let used = child_usage();
        let totals = Totals {
            cpu: used.cpu,
            peak_bytes: used.peak_bytes,
            wrote_to_disk: used.wrote_to_disk,
        };
        self.tell(&Notice::Down(totals))
    }

    fn turn(&mut self) -> Result<()> {
        let mut fds: Vec<Option<&dyn AsFd>> = vec![
            Some(self.supervisor),
            Some(&self.children),
            self.sockets.as_ref().map(|fd| fd as _),
            self.tracers.as_ref().map(|fd| fd as _),
        ];
        fds.extend(self.jobs.iter().map(|job| match &job.handle {
            Handle::Leader(leader) => Some(leader as _),
            Handle::Command(_) => None,
        }));
        let [request, children, socket, tracer, ref leaders @ ..] = ready(&fds, self.deadline)?[..]
        else {
            unreachable!("there is one answer for each descriptor");
        };
        // Backwards, because a job that ends leaves the list.
        for index in (0..leaders.len()).rev().filter(|index| leaders[*index]) {
            self.hear_leader(index)?;
        }
        if children {
            self.reap()?;
        }
        if socket {
            self.give_socket();
        }
        if tracer {
            self.refuse_tracer()?;
        }
        if request && !self.over {
            self.obey()?;
        }
        if self.deadline.is_some_and(|at| at <= Instant::now()) {
            self.kill_all();
            while !self.jobs.is_empty() {
                self.end(0, Ending::Timeout)?;
            }
        }
        Ok(())
    }

    fn obey(&mut self) -> Result<()> {
        let (request, fds) = self.supervisor.receive().step("hear from the supervisor")?;
        match request {
            Request::OpenTerminal => {
                let ends = open_terminal().step("open a terminal")?;
                self.supervisor
                    .send(&Notice::Terminal, &borrow_all(&ends))
                    .step("send a terminal")?;
            }
            Request::Start(job) => self.start(job, &fds)?,
            Request::Control(id, control) => {
                match self.jobs.iter().find(|job| job.id == id).map(|job| &job.handle) {
                    Some(Handle::Command(pid)) => command::control(*pid, control),
                    Some(Handle::Leader(leader)) => _ = leader.send(&request, &[]),
                    None => {}
                }
            }
            Request::Shutdown => self.kill_all(),
        }
        Ok(())
    }

    fn start(&mut self, job: Job, fds: &[OwnedFd]) -> Result<()> {
        let (id, last) = (job.id, job.last);
        // Commands inherit the highest score, so that a lack of memory kills them before init.
        self.set_oom_score(b"1000");
        let started = if job.has_terminal() {
            start_leader(job, fds)
                .map_err(|error| Ending::NotExecuted(error.raw_os_error().unwrap_or_default()))
        } else {
            command::start(&job, None, fds).map(Handle::Command)
        };
        self.set_oom_score(b"0");
        match started {
            Ok(handle) => self.jobs.push(Running { id, last, handle }),
            Err(ending) => self.announce_end(id, last, ending)?,
        }
        Ok(())
    }

    fn set_oom_score(&self, score: &[u8]) {
        _ = self.oom_score.as_ref().map(|file| file.write_at(score, 0));
    }

    fn reap(&mut self) -> Result<()> {
        self.children.next();
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            let is_it = |job: &Running| matches!(job.handle, Handle::Command(own) if own == pid);
            if let Some((index, ending)) =
                self.jobs.iter().position(is_it).zip(command::ending(status))
            {
                self.end(index, ending)?;
            }
        }
        Ok(())
    }

    fn hear_leader(&mut self, index: usize) -> Result<()> {
        let Handle::Leader(leader) = &self.jobs[index].handle else { return Ok(()) };
        match leader.receive() {
            Ok((Notice::Ended(_, ending), _)) => self.end(index, ending),
            Ok((notice, _)) => self.tell(&notice),
            Err(_) => self.end(index, Ending::Signal(Signal::KILL.as_raw() as u8)),
        }
    }

    fn give_socket(&mut self) {
        let Some(channel) = &self.sockets else { return };
        let answered = channel.receive::<bool>().and_then(|(ipv6, _)| {
            let family = if ipv6 { AddressFamily::INET6 } else { AddressFamily::INET };
            match socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None) {
                Ok(socket) => channel.send(&0, &[socket.as_fd()]),
                Err(errno) => channel.send(&errno.raw_os_error(), &[]),
            }
        });
        if answered.is_err() {
            self.sockets = None;
        }
    }

    fn refuse_tracer(&mut self) -> Result<()> {
        // This fails only if the caller has been killed meanwhile.
        _ = self.tracers.as_ref().map(seccomp::Listener::refuse);
        if std::mem::replace(&mut self.told_of_tracer, true) {
            return Ok(());
        }
        self.tell(&Notice::TracingRefused)
    }

    fn end(&mut self, index: usize, ending: Ending) -> Result<()> {
        let Running { id, last, .. } = self.jobs.remove(index);
        self.announce_end(id, last, ending)
    }

    fn announce_end(&mut self, id: u32, last: bool, ending: Ending) -> Result<()> {
        if last {
            self.kill_all();
        }
        self.tell(&Notice::Ended(id, ending))
    }

    fn kill_all(&mut self) {
        process::kill_namespace();
        self.over = true;
    }

    fn tell(&self, notice: &Notice) -> Result<()> {
        self.supervisor.send(notice, &[]).step("tell the supervisor")
    }
}

fn start_leader(job: Job, fds: &[OwnedFd]) -> std::io::Result<Handle> {
    let (leader, theirs) = Channel::pair()?;
    Fork::default().run(theirs, session::main)?;
    leader.send(&Request::Start(job), &borrow_all(fds))?;
    Ok(Handle::Leader(leader))
}

fn open_terminal() -> rustix::io::Result<[OwnedFd; 2]> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = openpt(flags)?;
    unlockpt(&master)?;
    ioctl_tiocgptpeer(&master, flags).map(|slave| [master, slave])
}
