//! The `process` tier, for hosts that give no namespaces.
//!
//! Init confines itself with Landlock and seccomp alone, and serves as it does in a jail. Its parent
//! is the *broker*, which stays unconfined and stands in for what the namespaces did: it makes every
//! connection, changes modes and times only in writable folders, keeps signals and priorities
//! among the sandbox's own processes, and kills them all at the end.

mod files;
mod filter;
mod sockets;

use std::os::fd::{AsFd, OwnedFd};

use bulkhead_plan::Network;
use bulkhead_sys::fork;
use bulkhead_sys::seccomp::{Call, Listener};
use bulkhead_sys::signal::{Signals, reset_actions};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{
    DumpableBehavior, Pid, Resource, Rlimit, Signal, WaitOptions, getpid, getrlimit, kill_process,
    set_child_subreaper, set_dumpable_behavior, setrlimit, setsid, wait,
};

pub(crate) use self::filter::program;
use self::filter::{Duty, duty};
use self::sockets::Sockets;
use crate::channel::Channel;
use crate::error::{Error, Result, Step};
use crate::init;
use crate::layout::Bare;
use crate::message::{Handles, Setup};
use crate::processes::{self, Process};

/// What becomes of a call.
enum Answer {
    /// The kernel takes it. Only for a call that was judged by its registers, which cannot change.
    GoOn,
    /// The broker has done it.
    Done,
    /// It returns this descriptor, which is closed on `exec` or not.
    Descriptor(OwnedFd, bool),
}

pub(crate) fn main(channel: OwnedFd) -> u8 {
    let supervisor = Channel::from(channel);
    Signals::all().block();
    reset_actions();
    let outcome = serve(&supervisor);
    processes::kill_own_descendants();
    while wait(WaitOptions::empty()).err() != Some(Errno::CHILD) {}
    // The supervisor sees the channel close only now, when nothing is left.
    init::report(&supervisor, outcome)
}

fn serve(supervisor: &Channel) -> Result<()> {
    setsid().step("start a session")?;
    set_child_subreaper(Some(getpid())).step("adopt orphans")?;
    let (network, _) = supervisor.receive::<Network>().step("receive the plan")?;
    let (setup, _) = supervisor.receive::<Setup>().step("receive the plan")?;
    for tasks in supervisor.receive::<Handles>().step("receive the cgroups")?.1 {
        rustix::io::write(tasks, b"0").step("join a cgroup")?;
    }
    let bare = setup
        .layout
        .bare
        .as_ref()
        .ok_or_else(|| Error::Init("the layout needs namespaces".into()))?;
    // We act for the sandbox, so we must have no right that it lacks.
    init::shed_privilege()?;
    let (sockets, gateway) = Sockets::new(&network).step("make a socket for the gateway")?;
    let signals = Signals::of([Signal::CHILD, Signal::TERM]).listen().step("listen for signals")?;

    let (to_init, theirs) = Channel::pair().step("make a socket for init")?;
    let init = fork::plain(theirs, init::bare_main).step("start init")?;
    set_dumpable_behavior(DumpableBehavior::NotDumpable).step("protect the broker's memory")?;
    to_init.send(&setup, &[supervisor.as_fd(), gateway.as_fd()]).step("start init")?;
    // An init that fails tells the supervisor why.
    let Some(calls) = to_init.receive::<()>().ok().and_then(|(_, mut fds)| fds.pop()) else {
        return Ok(());
    };
    let most = getrlimit(Resource::Nofile).maximum;
    _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });

    let mut broker = Broker { calls: calls.into(), init, bare, sockets };
    loop {
        let mut fds = [
            PollFd::new(supervisor, PollFlags::empty()),
            PollFd::new(&signals, PollFlags::IN),
            PollFd::new(&broker.calls, PollFlags::IN),
        ];
        retry_on_intr(|| poll(&mut fds, None)).step("wait")?;
        let [gone, signalled, called] = fds.map(|fd| fd.revents());
        let told_to_end =
            || std::iter::from_fn(|| signals.next()).any(|it| it.signal == Signal::TERM);
        if !gone.is_empty() || !signalled.is_empty() && (told_to_end() || broker.has_lost_init()) {
            return Ok(());
        }
        if called.contains(PollFlags::IN) {
            broker.answer();
        }
    }
}

struct Broker<'a> {
    calls: Listener,
    init: Pid,
    bare: &'a Bare,
    sockets: Sockets,
}

impl Broker<'_> {
    /// Init keeps the time, and no PID namespace keeps a command from stopping it.
    fn has_lost_init(&self) -> bool {
        while let Ok(Some((child, status))) = wait(WaitOptions::NOHANG | WaitOptions::UNTRACED) {
            if child == self.init
                && (!status.stopped() || kill_process(child, Signal::CONT).is_err())
            {
                return true;
            }
        }
        false
    }

    /// Taking and answering fail only if the caller has been killed meanwhile.
    fn answer(&mut self) {
        let Ok(call) = self.calls.next() else { return };
        let answer = match duty(call.number) {
            Some(Duty::Socket) => self.sockets.make(&call),
            Some(Duty::Connect) => self.sockets.connect(&call, self.bare),
            Some(Duty::Listen) => self.sockets.listen(&call),
            Some(Duty::File(change)) => files::change(&call, change, self.bare),
            Some(Duty::Target(argument)) => self.check_target(&call, argument),
            None => Err(Errno::PERM),
        };
        let answered = match answer {
            Ok(Answer::GoOn) => self.calls.answer(call.id, Ok(())),
            Ok(Answer::Done) => self.calls.succeed(call.id),
            Ok(Answer::Descriptor(fd, close_on_exec)) => {
                self.calls.give(call.id, fd.as_fd(), close_on_exec)
            }
            Err(errno) => Err(errno),
        };
        _ = answered.or_else(|errno| self.calls.answer(call.id, Err(errno)));
    }

    /// Lets a call go on if the process or group that it names descends from init.
    fn check_target(&self, call: &Call, argument: usize) -> rustix::io::Result<Answer> {
        let target = call.arguments[argument] as i32;
        let mut process = match target {
            -1 | i32::MIN => return Err(Errno::PERM),
            0 => return Ok(Answer::GoOn),
            // A group lies within one session, and ours are all the sandbox's own.
            ..0 => processes::on_host().into_iter().find(|it| Pid::as_raw(it.group) == -target),
            _ => Pid::from_raw(target).and_then(Process::on_host),
        }
        .ok_or(Errno::SRCH)?;
        while process.parent != Some(self.init) {
            process = process.parent.and_then(Process::on_host).ok_or(Errno::PERM)?;
        }
        Ok(Answer::GoOn)
    }
}
