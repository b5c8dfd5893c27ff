//! Init's two parts in a tier with a guest: outside it, as the bridge's parent, and inside it.

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use bulkhead_plan::endpoint::Endpoint;
use bulkhead_sys::landlock::Allow;
use bulkhead_sys::seccomp;
use bulkhead_sys::spawn::Exec;
use rustix::mount::{MountFlags, mount};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::process::{DumpableBehavior, Pid, chdir, fchdir, pivot_root, set_dumpable_behavior};
use rustix::thread::CapabilitySet;

use super::confine::{Wall, give_up_privilege};
use super::covers::attach;
use super::root::{EMPTY, new_filesystem, open_path};
use super::serve::Server;
use crate::channel::Channel;
use crate::error::{Result, Step};
use crate::grant::copy_tree;
use crate::message::Notice;
use crate::monitor::{BRIDGE, Confinement, Monitor, OLD_ROOT, ROOT, VIEW};
use crate::processes;
use crate::seccomp::{filter, in_gvisor};

/// How long a request may wait for a bridge that has stopped listening.
const PATIENCE: Duration = Duration::from_secs(10);

/// What is held back until the guest has booted.
pub(super) struct Booting {
    pub roles: Vec<Endpoint>,
    pub fds: Vec<OwnedFd>,
    pub timeout: Option<Duration>,
}

pub(super) struct Guest {
    pub bridge: Channel,
    /// The sandbox's root as a native command would have it.
    pub root: OwnedFd,
    pub booting: Option<Booting>,
    /// A machine's memory, which is only held. Its last holder spends tens of milliseconds on freeing
    /// it, and the supervisor waits for the monitor's exit but not for init's.
    pub memory: Option<OwnedFd>,
}

/// Moves from the sandbox's root to the monitor's, and returns the former.
pub(super) fn step_aside(monitor: &Monitor, wall: &Wall) -> io::Result<OwnedFd> {
    let copy = |path: &str| copy_tree(open_path(path)?);
    let cover =
        |path: &str, tree: OwnedFd| attach(&tree, &open_path(path.trim_start_matches('/'))?);
    let root = open_path("/")?;
    let (view, devices, top) = (copy("/")?, copy("/dev")?, copy(ROOT)?);
    attach(&top, &open_path(ROOT)?)?;
    wall.allow(Allow::Read, &top)?;
    fchdir(&top)?;
    cover(VIEW, view)?;
    cover("dev", devices)?;
    match monitor.nests {
        // Its own fresh `/proc` would be refused if ours had masks.
        true => mount(
            "proc",
            "proc",
            "proc",
            MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC,
            None,
        )?,
        false => cover("proc", copy("/proc")?)?,
    }
    // A guest has its own of these, and must not read the monitor's.
    cover(&format!("{VIEW}/proc"), copy(EMPTY)?)?;
    cover(
        &format!("{VIEW}/dev"),
        new_filesystem("tmpfs", &[("size", "4k"), ("nr_inodes", "64")])?,
    )?;
    // The old root stays mounted, or its descriptor would lose all that is beneath it.
    pivot_root(".", &OLD_ROOT[1..]).and(chdir("/"))?;
    cover(OLD_ROOT, copy(EMPTY)?).map(|()| root)
}

impl Guest {
    pub fn start(monitor: &Monitor, root: OwnedFd, booting: Booting) -> io::Result<Self> {
        let (bridge, theirs) = Channel::pair()?;
        let null = File::options().read(true).write(true).open("/dev/null")?;
        let (argv, stdio) = ([CString::new(BRIDGE)?], [theirs.as_fd(), null.as_fd(), null.as_fd()]);
        Exec { path: &argv[0], argv: &argv, envp: &[], stdio, foreground: None }.spawn()?;
        drop(theirs);
        set_socket_timeout(&bridge, Timeout::Send, Some(PATIENCE))?;
        bridge.send(&monitor.brief, &[])?;
        Ok(Self { bridge, root, booting: Some(booting), memory: None })
    }
}

/// For pid 1 of a PID namespace in a guest, as the sandbox's user: confines itself as a native
/// init does, and serves `channel`. The guest's kernel is `linux`, or else gVisor's.
pub fn serve_in_guest(
    channel: &Channel,
    Confinement { tracing, root_caller }: Confinement,
    linux: bool,
    oom_score: Option<File>,
) -> Result<()> {
    set_dumpable_behavior(DumpableBehavior::NotDumpable).step("protect init's memory")?;
    give_up_privilege(CapabilitySet::empty())?;
    let filter = filter(tracing, root_caller);
    let calls = match linux {
        true => seccomp::install(filter),
        false => seccomp::install_unheard(&in_gvisor(filter)).map(|()| None),
    };
    let calls = calls.step("install the seccomp filter")?;
    channel.send(&Notice::Ready(Vec::new()), &[]).step("tell the agent")?;
    Server::new(channel, None, calls, oom_score, None)?.in_guest().run()
}

/// Whether ending this guest would lose nothing. `leader` is about to exit.
pub(super) fn is_vacant(leader: Option<Pid>) -> bool {
    let Ok(proc) = File::open("/proc") else { return false };
    let all = processes::numbers(proc);
    !all.is_empty()
        && all.iter().all(|pid| pid.is_init() || Some(*pid) == leader)
        && fs::read_dir("/dev/shm").is_ok_and(|mut entries| entries.next().is_none())
}
