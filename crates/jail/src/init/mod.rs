//! Pid 1 of a sandbox. It builds the jail, confines itself as tightly as any command, and only
//! then serves requests.

mod bare;
mod calls;
mod command;
mod confine;
mod covers;
mod folders;
mod guest;
mod image;
mod renames;
mod root;
mod serve;
mod session;
mod storage;

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use bulkhead_plan::Network;
use bulkhead_sys::fork;
use bulkhead_sys::signal::{Signals, reset_actions};
use rustix::process::{DumpableBehavior, Gid, Uid, set_dumpable_behavior, setsid};
use rustix::system::{setdomainname, sethostname};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

pub(crate) use self::bare::{main as bare_main, shed_privilege};
use self::confine::Wall;
pub use self::guest::serve_in_guest;
use self::guest::{Booting, Guest};
use self::root::Root;
use self::serve::Server;
pub(crate) use self::serve::open_terminal;
use crate::channel::{Channel, borrow_all};
use crate::error::{Error, Result, Step};
use crate::layout::HOSTNAME;
use crate::message::{Handles, Notice, Setup};
use crate::{grant, identity, net};

/// Starts in new user, PID and mount namespaces, with `channel` as its only descriptor.
///
/// Init ends when the channel closes, and the kernel then kills the rest of the namespace. So no
/// parent-death signal is needed, which would fire when the parent's *thread* ends.
pub(crate) fn main(channel: OwnedFd) -> u8 {
    let channel = Channel::from(channel);
    Signals::all().block();
    reset_actions();
    // The slowest step needs nothing from the supervisor, so it comes first.
    if let Err(errno) = fork::unshare_network_uts_ipc() {
        _ = channel.send(&Notice::NoNamespaces(errno.raw_os_error()), &[]);
        return 1;
    }
    report(&channel, build(&channel).and_then(Server::run))
}

/// Tells the supervisor of a failure, and returns the status to exit with.
pub(crate) fn report(supervisor: &Channel, outcome: Result<()>) -> u8 {
    let tell = |error: &Error| _ = supervisor.send(&Notice::Failed(error.to_string()), &[]);
    u8::from(outcome.inspect_err(tell).is_err())
}

fn build(channel: &Channel) -> Result<Server<'_>> {
    // Out of the caller's session, so that its terminal is not ours.
    setsid().step("start a session")?;
    sethostname(HOSTNAME.as_bytes()).and(setdomainname(b"(none)")).step("set the host name")?;

    let (network, _) = channel.receive::<Network>().step("receive the plan")?;
    let endpoints = net::configure(&network).map_err(|error| Error::Init(error.to_string()))?;

    let (setup, _) = channel.receive::<Setup>().step("receive the plan")?;
    let deadline = setup.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    let oom_score = File::options().write(true).open("/proc/self/oom_score_adj").ok();
    setup.apparmor.as_deref().map(crate::apparmor::confine_commands).transpose()?;
    let mut trees = Vec::new();
    if setup.root_caller {
        set_thread_groups(&[]).step("drop root's groups")?;
    } else {
        trees = grant::open_all(&setup.layout, None)?;
    }
    let (uid, gid) = identity::inside(setup.layout.build_root.is_some());
    let (uid, gid) = (Uid::from_raw(uid), Gid::from_raw(gid));
    set_thread_res_gid(gid, gid, gid).step("change group")?;
    set_thread_res_uid(uid, uid, uid).step("change user")?;
    // This closes our memory, descriptors and binary to commands, though they are the same user.
    set_dumpable_behavior(DumpableBehavior::NotDumpable).step("protect init's memory")?;

    let wall = Wall::new(setup.landlock)?;
    let root = Root::build(&setup.layout, &wall)?;
    let (handles, mut fds) = channel.receive::<Handles>().step("receive the grants")?;
    trees.extend(fds.split_off(handles.v1_cgroups));
    for tasks in fds {
        rustix::io::write(tasks, b"0").step("join a cgroup")?;
    }
    fork::unshare_cgroup().step("create the cgroup namespace")?;
    root.cover_and_enter(&setup.layout, trees, &wall)?;
    let monitor = setup.layout.monitor.as_ref();
    let view = monitor.map(|it| guest::step_aside(it, &wall)).transpose();
    let view = view.step("set up the monitor's root")?;
    let calls = confine::confine(wall, &setup)?;

    let (roles, mut fds): (Vec<_>, Vec<_>) = endpoints.into_iter().unzip();
    let mut sockets = None;
    if !network.publish.is_empty() {
        let (ours, theirs) = Channel::pair().step("make a socket for published ports")?;
        sockets = Some(ours);
        fds.push(theirs);
    }
    if let Some((monitor, view)) = monitor.zip(view) {
        let server = Server::new(channel, sockets, calls, oom_score, None)?;
        let guest = Guest::start(monitor, view, Booting { roles, fds, timeout: setup.timeout });
        return guest.map(|guest| server.with_guest(guest)).step("start the bridge");
    }
    channel
        .send(&Notice::Ready(roles), &borrow_all(&fds))
        .step("hand over the gateway's sockets")?;
    Ok(Server::new(channel, sockets, calls, oom_score, deadline)?.with_siblings(setup.has_siblings))
}

/// Waits until one of `fds` is readable or closed, and says which are. `None` is never ready.
fn ready(fds: &[Option<&dyn AsFd>], deadline: Option<Instant>) -> Result<Vec<bool>> {
    use rustix::event::{PollFd, PollFlags, poll};
    let mut polled: Vec<_> = fds
        .iter()
        .flatten()
        .map(|fd| PollFd::from_borrowed_fd(fd.as_fd(), PollFlags::IN))
        .collect();
    let left = deadline.and_then(|at| at.saturating_duration_since(Instant::now()).try_into().ok());
    rustix::io::retry_on_intr(|| poll(&mut polled, left.as_ref())).step("wait")?;
    let mut events = polled.iter().map(|fd| !fd.revents().is_empty());
    Ok(fds.iter().map(|fd| fd.is_some() && events.next() == Some(true)).collect())
}
