//! The guest's init, up to where it is the same as a native one.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use bulkhead_jail::monitor::serve_in_guest;
use bulkhead_jail::{Channel, Notice};
use bulkhead_sys::signal::{Signals, reset_actions};
use bulkhead_sys::{fork, guest, process};
use rustix::fs::Mode;
use rustix::mount::{MountFlags, mount};
use rustix::process::{Resource, Rlimit, setrlimit, umask};

use super::{gvisor, in_machine, machine};
use crate::Step;
use crate::protocol::Orders;

pub const PLAIN: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);

/// It waits for its [`Orders`], and its first notice says whether it stands.
pub fn start() -> io::Result<Channel> {
    let (channel, theirs) = Channel::pair()?;
    guest::unshare_pids().step("start init")?;
    let child = match in_machine() {
        true => fork::plain(theirs, |channel| main(channel, true)),
        false => fork::plain(theirs, |channel| main(channel, false)),
    };
    child.map(|_| channel).step("start init")
}

fn main(channel: OwnedFd, in_machine: bool) -> u8 {
    let channel = Channel::from(channel);
    Signals::all().block();
    reset_actions();
    let Err(error) = run(&channel, in_machine) else { return 0 };
    _ = channel.send(&Notice::Failed(error.to_string()), &[]);
    1
}

fn run(channel: &Channel, in_machine: bool) -> io::Result<()> {
    process::start_session().step("start a session")?;
    umask(Mode::empty());
    if in_machine {
        machine::join_cgroup()?;
    }
    let (orders, _) = channel.receive::<Orders>()?;
    let (current, maximum) = orders.open_files;
    // The guest's kernel may allow fewer than the host's does.
    _ = setrlimit(Resource::Nofile, Rlimit { current, maximum });
    let oom_score = match in_machine {
        true => machine::enter(&orders)?,
        false => gvisor::enter(&orders).map(|()| None)?,
    };
    umask(Mode::from_raw_mode(orders.umask));
    serve_in_guest(channel, orders.confinement, in_machine, oom_score).map_err(io::Error::other)
}

pub fn mount_tmpfs(at: impl AsRef<Path>, options: &str) -> io::Result<()> {
    let options = std::ffi::CString::new(options)?;
    mount("tmpfs", at.as_ref(), "tmpfs", PLAIN, &*options)
        .step(format_args!("mount {}", at.as_ref().display()))
}

/// What both kinds of guest have of their own: `/proc`, `/dev/shm` and the revealed limits.
pub fn mount_own(root: &Path, orders: &Orders) -> io::Result<()> {
    mount("proc", root.join("proc"), "proc", PLAIN | MountFlags::NOEXEC, None)
        .step("mount /proc")?;
    mount_tmpfs(root.join("dev/shm"), &format!("mode=1777,size={}", orders.scratch_bytes.max(1)))?;
    if orders.revealed.is_empty() {
        return Ok(());
    }
    let folder = root.join("sys/fs/cgroup");
    mount_tmpfs(root.join("sys/fs"), "mode=755")?;
    make_folder(&folder)?;
    for (name, value) in &orders.revealed {
        write_read_only(&folder.join(name), format!("{value}\n").as_bytes())?;
    }
    Ok(())
}

pub fn make_folder(path: &Path) -> io::Result<()> {
    use std::os::unix::fs::DirBuilderExt;
    fs::DirBuilder::new().recursive(true).mode(0o755).create(path)
}

pub fn write_read_only(path: &Path, contents: &[u8]) -> io::Result<()> {
    use std::os::unix::fs::OpenOptionsExt;
    let mut file = File::options().write(true).create_new(true).mode(0o444).open(path)?;
    io::Write::write_all(&mut file, contents)
}
