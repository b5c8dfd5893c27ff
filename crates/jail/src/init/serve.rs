//! Init's life once it is confined: start jobs, reap, and take everything down.
//!
//! What the sandbox does can cause only a bounded number of notices between two requests, so a
//! suspended supervisor never blocks this loop, and the wall time holds.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::time::Instant;

use bulkhead_sys::signal::{self, Signals};
use bulkhead_sys::{fork, process, seccomp};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, wait};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};

use super::calls::Calls;
use super::guest::{self, Booting, Guest};
use super::root::open_path;
use super::{command, ready, session};
use crate::channel::{Channel, borrow_all};
use crate::error::{Error, Result, Step};
use crate::message::{Control, Ending, Job, Notice, Request, Totals};
use crate::processes;

const KILLED: Ending = Ending::Signal(Signal::KILL.as_raw() as u8);

struct Running {
    id: u32,
    last: bool,
    deadline: Option<Instant>,
    handle: Handle,
}

enum Handle {
    Command(Pid),
    /// A job with a terminal, or whose descendants matter, is run by a session leader.
    Leader(Channel, Pid),
    /// The bridge has it, and the guest's init keeps its time.
    Guest,
}

pub(super) struct Server<'a> {
    supervisor: &'a Channel,
    /// Requests for TCP sockets, for published ports.
    sockets: Option<Channel>,
    calls: Option<Calls>,
    told_of_tracer: bool,
    children: signal::Listener,
    oom_score: Option<File>,
    has_siblings: bool,
    in_guest: bool,
    deadline: Option<Instant>,
    jobs: Vec<Running>,
    guest: Option<Guest>,
    over: bool,
}

impl<'a> Server<'a> {
    pub fn new(
        supervisor: &'a Channel,
        sockets: Option<Channel>,
        calls: Option<seccomp::Listener>,
        oom_score: Option<File>,
        deadline: Option<Instant>,
    ) -> Result<Self> {
        let children = Signals::of([Signal::CHILD]).listen().step("listen for children")?;
        let (jobs, told_of_tracer, over) = (Vec::new(), false, false);
        Ok(Self {
            supervisor,
            sockets,
            calls: calls.map(Calls::new),
            told_of_tracer,
            children,
            oom_score,
            has_siblings: false,
            in_guest: false,
            deadline,
            jobs,
            guest: None,
            over,
        })
    }

    pub fn with_guest(self, guest: Guest) -> Self {
        Self { guest: Some(guest), ..self }
    }

    pub fn in_guest(self) -> Self {
        Self { in_guest: true, ..self }
    }

    pub fn with_siblings(self, has_siblings: bool) -> Self {
        Self { has_siblings, ..self }
    }

    pub fn run(mut self) -> Result<()> {
        while !self.over {
            self.turn()?;
        }
        while wait(WaitOptions::empty()).err() != Some(Errno::CHILD) {}
        self.tell(&Notice::Down(Totals::of_children()))
    }

    fn turn(&mut self) -> Result<()> {
        let mut fds: Vec<Option<&dyn AsFd>> = vec![
            Some(self.supervisor),
            Some(&self.children),
            self.sockets.as_ref().map(|fd| fd as _),
            self.calls.as_ref().map(|fd| fd as _),
            self.guest.as_ref().map(|guest| &guest.bridge as _),
        ];
        fds.extend(self.jobs.iter().map(|job| match &job.handle {
            Handle::Leader(leader, _) => Some(leader as _),
            Handle::Command(_) | Handle::Guest => None,
        }));
        let first = self.jobs.iter().filter_map(|job| job.deadline).chain(self.deadline).min();
        let [request, children, socket, call, bridge, ref leaders @ ..] = ready(&fds, first)?[..]
        else {
            unreachable!("there is one answer for each descriptor");
        };
        // Backwards, because a job that ends leaves the list.
        for index in (0..leaders.len()).rev().filter(|index| leaders[*index]) {
            self.hear_leader(index)?;
        }
        if bridge {
            self.hear_bridge()?;
        }
        if children {
            self.reap()?;
        }
        if socket {
            self.give_socket();
        }
        if call {
            self.answer_call()?;
        }
        if request && !self.over {
            self.obey()?;
        }
        let is_due = |deadline: Option<Instant>| deadline.is_some_and(|at| at <= Instant::now());
        while let Some(index) = self.jobs.iter().position(|job| is_due(job.deadline)) {
            self.kill_job(index, Ending::Timeout)?;
        }
        if is_due(self.deadline) {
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
                let Some(index) = self.jobs.iter().position(|job| job.id == id) else {
                    return Ok(());
                };
                match (&self.jobs[index].handle, control) {
                    (Handle::Command(pid), _) => command::control(*pid, control),
                    (Handle::Leader(..), Control::Kill) => self.kill_job(index, KILLED)?,
                    (Handle::Leader(leader, _), _) => _ = leader.send(&request, &[]),
                    (Handle::Guest, _) => self.pass_on(&request, &[])?,
                }
            }
            Request::Shutdown => self.kill_all(),
            Request::OpenRoot => {
                let root = open_path("/").step("open the root")?;
                let root = self.guest.as_ref().map_or(&root, |guest| &guest.root);
                self.supervisor.send(&Notice::Root, &[root.as_fd()]).step("send the root")?;
            }
            Request::GoOn => self.pass_on(&request, &[])?,
            Request::SaveMemory if self.guest.is_some() => self.pass_on(&request, &fds)?,
            Request::SaveMemory => {
                self.tell(&Notice::MemorySaved(Err("there is no guest".into())))?
            }
            Request::Suspend(stop) => {
                process::signal_namespace(if stop { Signal::STOP } else { Signal::CONT });
            }
        }
        Ok(())
    }

    fn start(&mut self, job: Job, fds: &[OwnedFd]) -> Result<()> {
        let (id, last) = (job.id, job.last);
        if self.guest.is_some() {
            self.jobs.push(Running { id, last, deadline: None, handle: Handle::Guest });
            return self.pass_on(&Request::Start(job), fds);
        }
        let deadline = job.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        // Commands inherit the highest score, so that a lack of memory kills them before init.
        // Among equal scores the largest process goes, so an agent's must be below its siblings'.
        self.set_oom_score(if self.has_siblings { b"100" } else { b"1000" });
        let started = if job.needs_leader() {
            start_leader(job, fds)
                .map_err(|error| Ending::NotExecuted(error.raw_os_error().unwrap_or_default()))
        } else {
            command::start(&job, None, fds).map(Handle::Command)
        };
        self.set_oom_score(b"0");
        match started {
            Ok(handle) => self.jobs.push(Running { id, last, deadline, handle }),
            Err(ending) => self.announce_end(id, last, None, ending)?,
        }
        Ok(())
    }

    fn set_oom_score(&self, score: &[u8]) {
        _ = self.oom_score.as_ref().map(|file| file.write_at(score, 0));
    }

    fn reap(&mut self) -> Result<()> {
        self.children.next();
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            self.calls.iter_mut().for_each(|calls| calls.reaped(pid));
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
        let Handle::Leader(leader, _) = &self.jobs[index].handle else { return Ok(()) };
        match leader.receive() {
            Ok((Notice::Ended(_, ending), _)) => self.end(index, ending),
            Ok((notice, _)) => self.tell(&notice),
            Err(_) => self.end(index, KILLED),
        }
    }

    /// A bridge that has gone is no error here: its last notice says more.
    fn pass_on(&self, request: &Request, fds: &[OwnedFd]) -> Result<()> {
        match self.guest.as_ref().map(|guest| guest.bridge.send(request, &borrow_all(fds))) {
            Some(Err(error)) if error.kind() != std::io::ErrorKind::BrokenPipe => {
                Err(error).step("reach the bridge")
            }
            _ => Ok(()),
        }
    }

    fn hear_bridge(&mut self) -> Result<()> {
        let Some(guest) = &mut self.guest else { return Ok(()) };
        let lost = || Error::Init("the bridge to the guest was killed".into());
        let (notice, mut attached) = guest.bridge.receive().map_err(|_| lost())?;
        match notice {
            Notice::Ready(_) => {
                let Some(Booting { roles, fds, timeout }) = guest.booting.take() else {
                    return Ok(());
                };
                guest.memory = attached.pop();
                self.deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
                self.supervisor
                    .send(&Notice::Ready(roles), &borrow_all(&fds))
                    .step("hand over the gateway's sockets")
            }
            Notice::Ended(id, ending) => {
                let index = self.jobs.iter().position(|job| job.id == id);
                index.map_or(Ok(()), |index| self.end(index, ending))
            }
            Notice::Failed(why) => Err(Error::Init(why)),
            notice @ (Notice::Started(_)
            | Notice::Pid(..)
            | Notice::Stopped(..)
            | Notice::Used(..)
            | Notice::Counted(..)
            | Notice::Vacant(_)
            | Notice::TracingRefused
            | Notice::MemorySaved(_)) => self.tell(&notice),
            _ => Err(lost()),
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

    fn answer_call(&mut self) -> Result<()> {
        let was_tracer =
            self.calls.as_mut().is_some_and(|calls| calls.answer(self.guest.is_some()));
        if !was_tracer || std::mem::replace(&mut self.told_of_tracer, true) {
            return Ok(());
        }
        self.tell(&Notice::TracingRefused)
    }

    /// The leader goes last. While it lives, no descendant can leave its tree.
    fn kill_job(&mut self, index: usize, ending: Ending) -> Result<()> {
        if let Handle::Leader(_, leader) = self.jobs[index].handle {
            _ = kill_process(leader, Signal::STOP);
            processes::kill_descendants(leader);
            _ = kill_process(leader, Signal::KILL);
        }
        self.end(index, ending)
    }

    fn end(&mut self, index: usize, ending: Ending) -> Result<()> {
        let Running { id, last, handle, .. } = self.jobs.remove(index);
        let leader = if let Handle::Leader(_, pid) = handle { Some(pid) } else { None };
        self.announce_end(id, last, leader, ending)
    }

    fn announce_end(
        &mut self,
        id: u32,
        last: bool,
        leader: Option<Pid>,
        ending: Ending,
    ) -> Result<()> {
        if last {
            self.kill_all();
        } else if self.in_guest {
            self.tell(&Notice::Vacant(guest::is_vacant(leader)))?;
        }
        self.tell(&Notice::Ended(id, ending))
    }

    fn kill_all(&mut self) {
        processes::kill_own_descendants();
        self.over = true;
    }

    fn tell(&self, notice: &Notice) -> Result<()> {
        self.supervisor.send(notice, &[]).step("tell the supervisor")
    }
}

fn start_leader(job: Job, fds: &[OwnedFd]) -> std::io::Result<Handle> {
    let (leader, theirs) = Channel::pair()?;
    let pid = fork::plain(theirs, session::main)?;
    leader.send(&Request::Start(job), &borrow_all(fds))?;
    Ok(Handle::Leader(leader, pid))
}

pub(crate) fn open_terminal() -> rustix::io::Result<[OwnedFd; 2]> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = openpt(flags)?;
    unlockpt(&master)?;
    ioctl_tiocgptpeer(&master, flags).map(|slave| [master, slave])
}
