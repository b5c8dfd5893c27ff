//! What is particular to a gVisor guest.

use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::sync::LazyLock;
use std::{fs, io};

use bulkhead_jail::{GID, UID};
use bulkhead_sys::guest;
use rustix::fs::{AtFlags, CWD, Mode, OFlags, StatxFlags, chmod, open, statx};
use rustix::io::Errno;
use rustix::mount::{UnmountFlags, mount_bind, unmount};
use rustix::process::{Resource, Rlimit, Signal, setrlimit};
use rustix::termios::{LocalModes, SpecialCodeIndex as Code, tcgetattr};

use super::init::{mount_own, write_read_only};
use super::{IN_GVISOR, Wire};
use crate::Step;
use crate::protocol::Orders;

/// An empty file in the view, which is covered where gVisor needs the library.
pub const PRELOAD_LIST: &str = "/etc/ld.so.preload";
const TTY: &str = "/dev/tty";
const LIBRARY: &[u8] = bulkhead_sys::preload::EARLY_GVISOR;
/// The agent and init, which count against the same user's limit.
const OWN_PROCESSES: u64 = 2;

pub fn wire() -> io::Result<Wire> {
    if fs::read_to_string("/proc/mounts")?.contains(",directfs") {
        return Err(io::Error::other("runsc has direct access to files, past their covers"));
    }
    rustix::io::write(io::stdout(), &[0])?;
    Wire::new(io::stdin().as_fd().try_clone_to_owned()?, io::stdout().as_fd().try_clone_to_owned()?)
}

/// For init. The host's files are root's in a rootless runsc, so that user gets the number 1000.
pub fn enter(orders: &Orders) -> io::Result<()> {
    mount_own(Path::new("/"), orders)?;
    _ = unmount(IN_GVISOR, UnmountFlags::DETACH);
    for path in [IN_GVISOR, "/dev/fuse"] {
        _ = fs::remove_file(path).or_else(|_| fs::remove_dir(path));
    }
    if is_early() {
        // A grant may have taken the list's place. The sandbox is no weaker for that.
        _ = preload();
    }
    // Without `/dev/tty` as Linux has it, a link that follows the newest terminal stands in.
    if open(TTY, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty()).err() != Some(Errno::NXIO) {
        fs::remove_file(TTY).and_then(|()| symlink("pts/none", TTY)).step("replace /dev/tty")?;
    }
    chmod("/dev", Mode::from_raw_mode(0o555))?;
    let most = orders.pids.map(|pids| u64::from(pids) + OWN_PROCESSES);
    setrlimit(Resource::Nproc, Rlimit { current: most, maximum: most }).step("limit processes")?;

    guest::unshare_user().step("create a user namespace")?;
    // Only later releases have this file, and like Linux they refuse the group's map without it.
    _ = fs::write("/proc/self/setgroups", "deny");
    fs::write("/proc/self/uid_map", format!("{UID} 0 1\n")).step("map the user")?;
    fs::write("/proc/self/gid_map", format!("{GID} 0 1\n")).step("map the group")
}

/// Whether this is a release from before 2023, which lacks more than the flag that gives it away.
fn is_early() -> bool {
    static EARLY: LazyLock<bool> = LazyLock::new(|| {
        !super::in_machine()
            && statx(CWD, "/", AtFlags::NO_AUTOMOUNT, StatxFlags::TYPE).err() == Some(Errno::INVAL)
    });
    *EARLY
}

/// An early release's terminal sends no signals. Takes the keys that should out of `typed`.
pub fn take_signals(master: BorrowedFd<'_>, typed: &mut Vec<u8>) -> Vec<Signal> {
    let modes = is_early().then(|| tcgetattr(master).ok()).flatten();
    let Some(modes) = modes.filter(|it| it.local_modes.contains(LocalModes::ISIG)) else {
        return Vec::new();
    };
    let keys =
        [(Code::VINTR, Signal::INT), (Code::VQUIT, Signal::QUIT), (Code::VSUSP, Signal::TSTP)];
    let signal = |key: u8| {
        keys.iter().find(|it| key != 0 && modes.special_codes[it.0] == key).map(|it| it.1)
    };
    typed.extract_if(.., |key| signal(*key).is_some()).filter_map(signal).collect()
}

/// Points the stand-in for `/dev/tty`, if there is one, at a new job's terminal.
pub fn follow_terminal(slave: &OsStr) {
    if fs::read_link(TTY).is_ok() {
        _ = fs::remove_file(TTY).and_then(|()| symlink(slave, TTY));
    }
}

fn preload() -> io::Result<()> {
    let (library, list) = ("/dev/.early-gvisor.so", "/dev/.preload");
    write_read_only(library.as_ref(), LIBRARY)?;
    write_read_only(list.as_ref(), library.as_bytes())?;
    Ok(mount_bind(list, PRELOAD_LIST)?)
}
