//! The supervisor's side of a jail.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use bulkhead_plan::sync::lock;
use bulkhead_plan::{Network, Plan, Tier};
use bulkhead_sys::fork::Child;
use bulkhead_sys::landlock::Abi;
use bulkhead_sys::spawn::remove_folders_after;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, pidfd_send_signal, waitid};
use rustix::thread::{sched_getaffinity, sched_getcpu, sched_setaffinity};

use crate::cgroup::{Cgroups, Counters, Enforcement, FIRST_PERIOD, Remains};
use crate::channel::{Channel, borrow_all};
use crate::error::{Error, Result, Step};
use crate::identity::{Identity, Lender};
use crate::layout::Layout;
use crate::message::{Control, Handles, Job, Notice, Request, Setup};
use crate::{Launcher, apparmor, grant, userns};

/// How long init gets to take the sandbox down by itself once the wall time is up.
const GRACE: Duration = Duration::from_secs(2);
/// How long a request may wait for room, in a sandbox that outlasts its commands.
const PATIENCE: Duration = Duration::from_secs(10);

/// Init, and the cgroups around it. Dropping this kills the sandbox and waits until it is gone.
#[derive(Debug)]
struct Processes {
    init: Option<Child>,
    cgroups: Cgroups,
    /// Whether there are no namespaces. Our child is then a broker, which must do the killing.
    bare: bool,
}

impl Processes {
    fn fatal_signal(&self) -> Signal {
        if self.bare { Signal::TERM } else { Signal::KILL }
    }

    fn kill(&self) {
        if let Some(init) = &self.init {
            _ = pidfd_send_signal(&init.pidfd, self.fatal_signal());
            // Under v1 a frozen process does not die.
            _ = self.cgroups.freeze(false);
            self.cgroups.lift_quota();
        }
    }

    fn kill_and_wait(&mut self) {
        self.kill();
        if let Some(init) = self.init.take() {
            _ = retry_on_intr(|| waitid(WaitId::PidFd(init.pidfd.as_fd()), WaitIdOptions::EXITED));
        }
    }
}

impl Drop for Processes {
    fn drop(&mut self) {
        self.kill_and_wait();
    }
}

/// A jail whose init is making its namespaces, while the caller works out the layout.
#[derive(Debug)]
pub struct Shell {
    /// It closes first, which ends a broker that still waits for its layout.
    channel: Channel,
    processes: Processes,
    identity: Identity,
    landlock: Option<Abi>,
}

impl Shell {
    /// Starts init.
    pub fn new(plan: &Plan, launcher: &Launcher) -> Result<Self> {
        Self::start(plan, launcher, false)
    }

    /// The same for a layout with a `build_root`. The sandbox's one user is then called root.
    pub fn for_build(plan: &Plan, launcher: &Launcher) -> Result<Self> {
        Self::start(plan, launcher, true)
    }

    fn start(plan: &Plan, launcher: &Launcher, build: bool) -> Result<Self> {
        let landlock = Abi::probe();
        // Init is born in its v2 cgroup. Those of v1 are made while it is already at work.
        let mut cgroups = Cgroups::new(&plan.limits);
        cgroups.make_v2()?;
        if plan.nests() {
            cgroups.make_room()?;
        }
        let (channel, for_init) = Channel::pair().step("make a socket for init")?;
        let bare = plan.tier == Tier::Process;
        let init = launcher.launch(for_init, cgroups.birthplace(), landlock.is_none(), bare)?;
        let pid = init.pid;
        let processes = Processes { init: Some(init), cgroups, bare };
        move_to_another_cpu(pid).step("restore init's CPUs")?;

        let mut identity = Identity::Caller;
        if !bare {
            identity = Identity::choose(pid).step("read the caller's user map")?;
            identity.map(pid, build).map_err(|error| userns::explain(&error))?;
        }
        // Init sets this up while we work out the layout.
        send(&channel, &steering(&plan.network), &[])?;
        Ok(Self { processes, channel, identity, landlock })
    }

    /// The Landlock version that will be enforced.
    pub fn landlock(&self) -> Option<Abi> {
        self.landlock
    }

    /// Whether the sandbox runs as a stranger on the host, and not as the caller.
    pub fn runs_as_stranger(&self) -> bool {
        matches!(self.identity, Identity::Stranger(_))
    }

    /// Prepares for [`Jail::pause`], and for an init that stops listening.
    pub fn outlast_commands(&mut self) -> Result<()> {
        self.processes.cgroups.pausable = true;
        set_socket_timeout(&self.channel, Timeout::Send, Some(PATIENCE)).step("set a time limit")
    }

    /// Has init build the jail. The first notice says whether it could.
    pub fn furnish(self, plan: &Plan, mut layout: Layout) -> Result<Jail> {
        let Self { mut processes, channel, identity, landlock } = self;
        let landlock = landlock.filter(|_| !layout.monitor.as_ref().is_some_and(|it| it.nests));
        if plan.limits.reveal {
            processes.cgroups.make_v1()?;
            processes.cgroups.reveal(&mut layout);
        }
        let setup = Setup {
            apparmor: apparmor::choose(&layout, plan.tracing),
            layout,
            root_caller: matches!(identity, Identity::Stranger(_)),
            landlock: landlock.is_some(),
            tracing: plan.tracing,
            has_siblings: plan.nests() && plan.parent.is_none(),
            timeout: plan.limits.timeout,
        };
        send(&channel, &setup, &[])?;

        // Init builds the root meanwhile, and needs these only for what it mounts on top.
        if !plan.limits.reveal {
            processes.cgroups.make_v1()?;
        }
        processes.cgroups.check_required()?;
        let mut fds = processes.cgroups.open_v1_tasks()?;
        let handles = Handles { v1_cgroups: fds.len() };
        let mut lender = None;
        if let Identity::Stranger(id) = identity {
            fds.extend(grant::open_all(&setup.layout, Some(lender.insert(Lender::new(id))))?);
        }
        send(&channel, &handles, &borrow_all(&fds))?;
        processes.cgroups.sweep();
        let has_guest = setup.layout.monitor.is_some();
        if has_guest {
            // A boot runs none of the sandbox's code, and counts against neither quota nor time.
            processes.cgroups.lift_quota();
            let mut booted = [PollFd::new(&channel, PollFlags::IN)];
            retry_on_intr(|| poll(&mut booted, None)).step("wait for the guest")?;
            processes.cgroups.restore_quota()?;
        }

        let now = Instant::now();
        let deadline = plan.limits.timeout.and_then(|timeout| now.checked_add(timeout));
        let mut chores = vec![(now + FIRST_PERIOD, Chore::SettleQuota)];
        chores.extend(
            deadline.into_iter().flat_map(|at| [(at, Chore::LiftQuota), (at + GRACE, Chore::Kill)]),
        );
        Ok(Jail {
            processes,
            channel,
            identity,
            landlock,
            apparmor: setup.apparmor,
            chores,
            lender,
            in_guest: has_guest.then_some((0, 0)),
        })
    }
}

/// Init and we work side by side. The scheduler often queues a new child behind its parent, and
/// takes milliseconds to notice an idle CPU.
fn move_to_another_cpu(init: Pid) -> rustix::io::Result<()> {
    let Ok(all) = sched_getaffinity(None) else { return Ok(()) };
    let mut others = all;
    others.unset(sched_getcpu());
    match sched_setaffinity(Some(init), &others) {
        Ok(()) => sched_setaffinity(Some(init), &all),
        Err(_) => Ok(()),
    }
}

/// The part of a network that init needs.
fn steering(network: &Network) -> Network {
    let mut part = network.clone();
    (part.ca, part.secrets, part.rules, part.logins) = Default::default();
    part
}

#[derive(Clone, Copy, Debug)]
enum Chore {
    SettleQuota,
    /// Init shares the quota, and must not wait for its next share before it ends the sandbox.
    LiftQuota,
    Kill,
}

/// A running jail. Requests are not answered one by one: poll it, and read its notices.
///
/// It lives until it is dropped or the process that holds it ends, whichever thread made it.
#[derive(Debug)]
pub struct Jail {
    processes: Processes,
    channel: Channel,
    identity: Identity,
    landlock: Option<Abi>,
    apparmor: Option<String>,
    chores: Vec<(Instant, Chore)>,
    /// Dropping it waits for its children, so that is left for a quiet moment.
    lender: Option<Lender>,
    /// With a guest: its latest [`Notice::Counted`].
    in_guest: Option<(u64, u64)>,
}

impl Jail {
    /// The Landlock version that is enforced.
    pub fn landlock(&self) -> Option<Abi> {
        self.landlock
    }

    /// The AppArmor profile that commands run under.
    pub fn apparmor(&self) -> Option<&str> {
        self.apparmor.as_deref()
    }

    /// For a sandbox with no namespaces, whose init cannot reach the host's terminals: the master
    /// and the slave of a new one.
    pub fn host_terminal(&self) -> Option<Result<[OwnedFd; 2]>> {
        self.processes.bare.then(|| crate::init::open_terminal().step("open a terminal"))
    }

    /// Which limits are in force.
    pub fn limits(&self) -> Enforcement {
        self.processes.cgroups.enforcement()
    }

    /// Asks for a terminal of the sandbox's own. [`Notice::Terminal`] brings it.
    pub fn open_terminal(&self) -> Result<()> {
        send(&self.channel, &Request::OpenTerminal, &[])
    }

    /// Asks for the sandbox's root folder. [`Notice::Root`] brings it.
    pub fn open_root(&self) -> Result<()> {
        send(&self.channel, &Request::OpenRoot, &[])
    }

    /// The sandbox's user and group on the host, if they are not the caller's.
    pub fn stranger(&self) -> Option<u32> {
        match self.identity {
            Identity::Stranger(id) => Some(id),
            Identity::Caller => None,
        }
    }

    /// Freezes or thaws every process. Without a freezer they are signalled, which they can tell,
    /// and this returns false before they have stopped. A frozen init answers nothing.
    pub fn pause(&self, on: bool) -> Result<bool> {
        match self.processes.cgroups.freeze(on) {
            Some(frozen) => frozen.map(|()| true).step("use the cgroup freezer"),
            None => send(&self.channel, &Request::Suspend(on), &[]).map(|()| false),
        }
    }

    /// A descriptor of init's process, by which another thread can kill the sandbox.
    pub fn pidfd(&self) -> Result<OwnedFd> {
        self.processes.init.as_ref().ok_or(Error::InitLost)?.pidfd.try_clone().step("watch init")
    }

    /// The signal to send there.
    pub fn fatal_signal(&self) -> Signal {
        self.processes.fatal_signal()
    }

    /// What would be left if this process were killed.
    pub fn remains(&self) -> Remains {
        self.processes.cgroups.remains(self.processes.init.as_ref().map(|init| init.pid))
    }

    /// Its cgroups, for [`join_as_supervisor`](crate::join_as_supervisor).
    pub fn cgroup_folders(&self) -> Vec<std::path::PathBuf> {
        self.processes.cgroups.paths()
    }

    /// The memory in use now, where a cgroup counts it.
    pub fn memory_bytes(&self) -> Option<u64> {
        self.processes.cgroups.memory_bytes()
    }

    /// Starts a job. `fds` is its terminal, if it has one, and then its pipes.
    pub fn start(&self, job: Job, fds: &[OwnedFd]) -> Result<()> {
        send(&self.channel, &Request::Start(job), &borrow_all(fds))
    }

    /// Signals or resumes a job.
    pub fn control(&mut self, job: u32, control: Control) -> Result<()> {
        // A sandbox that has used up its long first period would hear of this late.
        self.processes.cgroups.settle_quota();
        send(&self.channel, &Request::Control(job, control), &[])
    }

    /// Asks init to kill everything. [`Notice::Down`] follows.
    pub fn shut_down(&self) -> Result<()> {
        send(&self.channel, &Request::Shutdown, &[])
    }

    /// Kills init, and waits until the kernel has ended all other processes with it.
    pub fn kill(&mut self) {
        self.processes.kill_and_wait();
    }

    /// Lets a sandbox that is being taken down exit at full speed.
    pub fn hurry(&self) {
        self.processes.cgroups.lift_quota();
    }

    /// Waits for the next notice. One that reports a failure becomes an error.
    pub fn receive(&mut self) -> Result<(Notice, Vec<OwnedFd>)> {
        self.lender = None;
        match self.channel.receive() {
            Ok((notice @ Notice::Counted(killed, refused), fds)) => {
                self.in_guest = Some((killed, refused));
                Ok((notice, fds))
            }
            // The kernel has killed the monitor, and the whole guest with it.
            Ok((Notice::Failed(_), _))
                if self.in_guest.is_some() && self.processes.cgroups.counters().oom_kills > 0 =>
            {
                Err(Error::InitLost)
            }
            Ok((Notice::Failed(why), _)) => Err(Error::Init(why)),
            Ok((Notice::NoNamespaces(errno), _)) => {
                Err(userns::explain(&io::Error::from_raw_os_error(errno)))
            }
            Err(error) if hung_up(&error) => Err(Error::InitLost),
            notice => notice.step("hear from init"),
        }
    }

    /// Does the timed work that is due, and says how soon to call again.
    pub fn tick(&mut self) -> Option<Duration> {
        let now = Instant::now();
        for (_, chore) in self.chores.extract_if(.., |(at, _)| *at <= now) {
            match chore {
                Chore::SettleQuota => self.processes.cgroups.settle_quota(),
                Chore::LiftQuota => self.processes.cgroups.lift_quota(),
                Chore::Kill => self.processes.kill(),
            }
        }
        self.chores.iter().map(|(at, _)| *at - now).min()
    }

    /// What the cgroups have counted.
    pub fn counters(&self) -> Counters {
        let (mut counters, (killed, refused)) =
            (self.processes.cgroups.counters(), self.in_guest.unwrap_or_default());
        counters.oom_kills = counters.oom_kills.saturating_add(killed);
        counters.refused_forks = counters.refused_forks.saturating_add(refused);
        counters
    }

    /// Stops a virtual machine, and has its memory written to `file`. [`Notice::MemorySaved`] follows.
    pub fn save_memory(&self, file: Option<BorrowedFd<'_>>) -> Result<()> {
        // The sandbox's processes stand still meanwhile.
        self.processes.cgroups.lift_quota();
        send(&self.channel, &Request::SaveMemory, file.as_slice())
    }

    /// Lets a machine run again, once the files that go with its memory are saved too.
    pub fn go_on(&mut self) -> Result<()> {
        self.processes.cgroups.restore_quota()?;
        self.processes.cgroups.settle_quota();
        send(&self.channel, &Request::GoOn, &[])
    }

    /// For a process that is about to exit, after [`Notice::Down`]: does not wait for the kernel
    /// to free the namespaces, and leaves a short-lived child to remove the cgroups.
    pub fn abandon(mut self) {
        let Some(init) = &self.processes.init else { return };
        let folders = self.processes.cgroups.folders();
        if folders.is_empty() || remove_folders_after(init.pidfd.as_fd(), folders).is_ok() {
            self.processes.init = None;
            self.processes.cgroups.forget();
        }
    }
}

impl AsFd for Jail {
    /// Readable when a notice waits.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

/// An init that has gone is no error here: its last notice says more.
fn send(channel: &Channel, message: &impl serde::Serialize, fds: &[BorrowedFd<'_>]) -> Result<()> {
    match channel.send(message, fds) {
        Err(error) if hung_up(&error) => Ok(()),
        sent => sent.step("send a request to init"),
    }
}

fn hung_up(error: &io::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof)
}

/// Gets TCP sockets from inside the sandbox's network namespace, for published ports.
#[derive(Debug)]
pub struct SocketSource(Mutex<Channel>);

impl SocketSource {
    /// Takes the last descriptor of [`Notice::Ready`].
    pub fn new(channel: OwnedFd) -> Self {
        Self(Mutex::new(channel.into()))
    }

    /// A new, unconnected socket.
    pub fn tcp_socket(&self, ipv6: bool) -> io::Result<OwnedFd> {
        let channel = lock(&self.0);
        channel.send(&ipv6, &[])?;
        let (errno, mut fds) = channel.receive::<i32>()?;
        fds.pop().ok_or_else(|| io::Error::from_raw_os_error(errno))
    }
}
