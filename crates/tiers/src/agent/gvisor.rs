//! What is particular to a gVisor guest.

use std::os::fd::AsFd;
use std::path::Path;
use std::{fs, io};

use bulkhead_jail::{GID, UID};
use bulkhead_sys::guest;
use rustix::fs::{AtFlags, CWD, StatxFlags, statx};
use rustix::io::Errno;
use rustix::mount::{UnmountFlags, mount_bind, unmount};
use rustix::process::{Resource, Rlimit, setrlimit};

use super::init::{mount_own, write_read_only};
use super::{IN_GVISOR, Wire};
use crate::Step;
use crate::protocol::Orders;

/// An empty file in the view, which is covered where gVisor needs the library.
pub const PRELOAD_LIST: &str = "/etc/ld.so.preload";
const STATX_LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/statx.so"));
/// The agent and init, which count against the same user's limit.
const OWN_PROCESSES: u64 = 2;

pub fn wire() -> io::Result<Wire> {
    Wire::new(io::stdin().as_fd().try_clone_to_owned()?, io::stdout().as_fd().try_clone_to_owned()?)
}

/// For init. The host's files are root's in a rootless runsc, so that user gets the number 1000.
pub fn enter(orders: &Orders) -> io::Result<()> {
    mount_own(Path::new("/"), orders)?;
    _ = unmount(IN_GVISOR, UnmountFlags::DETACH);
    for path in [IN_GVISOR, "/dev/fuse"] {
        _ = fs::remove_file(path);
    }
    if statx(CWD, "/", AtFlags::NO_AUTOMOUNT, StatxFlags::TYPE).err() == Some(Errno::INVAL) {
        // A grant may have taken the list's place. Then only `ls` and `stat` suffer.
        _ = preload();
    }
    let most = orders.pids.map(|pids| u64::from(pids) + OWN_PROCESSES);
    setrlimit(Resource::Nproc, Rlimit { current: most, maximum: most }).step("limit processes")?;

    guest::unshare_user().step("create a user namespace")?;
    fs::write("/proc/self/uid_map", format!("{UID} 0 1\n")).step("map the user")?;
    fs::write("/proc/self/gid_map", format!("{GID} 0 1\n")).step("map the group")
}

fn preload() -> io::Result<()> {
    let (library, list) = ("/dev/.statx.so", "/dev/.preload");
    write_read_only(library.as_ref(), STATX_LIBRARY)?;
    write_read_only(list.as_ref(), library.as_bytes())?;
    Ok(mount_bind(list, PRELOAD_LIST)?)
}
