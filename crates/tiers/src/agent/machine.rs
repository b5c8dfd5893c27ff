//! What is particular to a virtual machine, in which the agent starts from nothing.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::time::Duration;

use bulkhead_jail::layout::HOSTNAME;
use bulkhead_jail::{GID, UID};
use bulkhead_sys::{fork, guest};
use rustix::fs::{CWD, FileType, Mode, OFlags, makedev, mknodat, open};
use rustix::mount::{MountFlags, mount, mount_bind, mount_bind_recursive, mount_remount};
use rustix::process::{Gid, Resource, Rlimit, Uid, chdir, chroot, setrlimit, umask};
use rustix::system::{finit_module, sethostname};
use rustix::thread::{set_thread_res_gid, set_thread_res_uid};
use rustix::time::{ClockId, clock_settime};

use super::init::{PLAIN, make_folder, mount_own, mount_tmpfs};
use super::{Wire, dial_bridge, files, network};
use crate::Step;
use crate::protocol::{Fresh, Orders};

/// Where the sandbox's files are mounted.
pub const VIEW: &str = "/view";
const PORT: u8 = 1;
/// The agent holds one for each connection, and the kernel starts it with room for only 1024.
const DESCRIPTORS: u64 = 8192;
const CGROUP: &str = "/cgroup/sandbox";
const DEVICES: [(&str, u32, u32); 6] = [
    ("null", 1, 3),
    ("zero", 1, 5),
    ("full", 1, 7),
    ("random", 1, 8),
    ("urandom", 1, 9),
    ("tty", 5, 0),
];
const LINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];

/// The part that is the same for every sandbox. `/dev` becomes the sandbox's, and the kernel's own
/// devices are in `/devices`.
pub fn boot() -> io::Result<Wire> {
    umask(Mode::empty());
    let descriptors = Rlimit { current: Some(DESCRIPTORS), maximum: Some(DESCRIPTORS) };
    setrlimit(Resource::Nofile, descriptors).step("raise the limit on descriptors")?;
    for (kind, at) in
        [("devtmpfs", "/devices"), ("proc", "/proc"), ("sysfs", "/sys"), ("cgroup2", "/cgroup")]
    {
        make_folder(at.as_ref())?;
        mount(kind, at, kind, MountFlags::NOSUID, None).step(format_args!("mount {at}"))?;
    }
    make_devices().step("set up /dev")?;
    sethostname(HOSTNAME.as_bytes())?;
    fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")?;
    // The memory limit is the cgroup's, as on the host, and not the size of the machine.
    fs::write("/proc/sys/vm/overcommit_memory", "1")?;
    fs::write("/cgroup/cgroup.subtree_control", "+memory +pids").step("enable the controllers")?;
    [CGROUP, VIEW].into_iter().try_for_each(|path| make_folder(path.as_ref()))?;

    let word = |index| std::env::args().nth(index).unwrap_or_default();
    let (link, sharing) = (word(1), word(2));
    [&link, &sharing, "network"].into_iter().try_for_each(load)?;
    let vsock = link == "vsock";
    let wire = if vsock { dial_bridge() } else { open_port(PORT) }?;
    if sharing == "fuse" {
        files::start(vsock)?;
    }
    Ok(wire)
}

/// A serial port appears, and then connects, a moment after its driver.
pub fn open_port(number: u8) -> io::Result<Wire> {
    let end = format!("p{number}");
    loop {
        let names = fs::read_dir("/sys/class/virtio-ports")?.flatten().map(|it| it.file_name());
        for name in names.filter(|name| name.to_string_lossy().ends_with(&end)) {
            let port = Path::new("/devices").join(name);
            let Ok(port) = open(port, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty()) else {
                continue;
            };
            let mut wire = Wire::over(port)?;
            while wire.fill().is_err() {
                std::thread::sleep(Duration::from_millis(1));
            }
            return Ok(wire);
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn make_devices() -> io::Result<()> {
    mount("tmpfs", "/dev", "tmpfs", MountFlags::NOSUID, c"mode=755")?;
    for (name, major, minor) in DEVICES {
        let (path, mode) = (format!("/dev/{name}"), Mode::from_raw_mode(0o666));
        mknodat(CWD, path, FileType::CharacterDevice, mode, makedev(major, minor))?;
    }
    LINKS.into_iter().try_for_each(|(name, target)| symlink(target, format!("/dev/{name}")))?;
    ["/dev/pts", "/dev/shm"].into_iter().try_for_each(|path| make_folder(path.as_ref()))?;
    let options = c"newinstance,ptmxmode=0666,mode=0620,max=256";
    Ok(mount("devpts", "/dev/pts", "devpts", MountFlags::NOSUID | MountFlags::NOEXEC, options)?)
}

/// Loads one of the groups of modules that [`crate::kernel`] has packed.
fn load(group: &str) -> io::Result<()> {
    for name in fs::read_to_string(format!("/modules/{group}.list"))?.lines() {
        let path = format!("/modules/{name}");
        match File::open(&path) {
            // An earlier group needed it too.
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            module => finit_module(module?, c"", 0).step(format_args!("load the module {name}"))?,
        }
        fs::remove_file(path)?;
    }
    Ok(())
}

pub fn refresh(Fresh { time, seed }: Fresh) -> io::Result<()> {
    clock_settime(ClockId::Realtime, time.try_into().map_err(io::Error::other)?)
        .step("set the clock")?;
    guest::reseed(File::open("/dev/urandom")?, seed).step("seed the random numbers")
}

pub fn freeze(on: bool) -> io::Result<()> {
    set("cgroup.freeze", u8::from(on))
}

fn set(file: &str, value: impl ToString) -> io::Result<()> {
    fs::write(format!("{CGROUP}/{file}"), value.to_string()).step(format_args!("set {file}"))
}

/// Processes killed for memory, and forks refused.
pub fn counters() -> (u64, u64) {
    let count = |file: &str, name: &str| {
        let text = fs::read_to_string(format!("{CGROUP}/{file}")).unwrap_or_default();
        text.lines().find_map(|line| line.strip_prefix(name)?.parse().ok()).unwrap_or(0)
    };
    (count("memory.events", "oom_kill "), count("pids.events", "max "))
}

/// Sets the limits, and mounts the view unless [`files`] has.
pub fn furnish(orders: &Orders) -> io::Result<()> {
    orders.memory.into_iter().try_for_each(|bytes| set("memory.max", bytes))?;
    // Init is not one of the user's processes.
    orders.pids.into_iter().try_for_each(|pids| set("pids.max", u64::from(pids) + 1))?;
    if orders.virtiofs {
        mount("view", VIEW, "virtiofs", PLAIN, None).step("mount the files")?;
    }
    Ok(())
}

/// For init.
pub fn join_cgroup() -> io::Result<()> {
    set("cgroup.procs", 0)?;
    fork::unshare_cgroup().step("create the cgroup namespace")
}

/// For init. Returns its `oom_score_adj`, which it can open no later.
pub fn enter(orders: &Orders) -> io::Result<Option<File>> {
    let view = Path::new(VIEW);
    mount_bind_recursive("/dev", view.join("dev")).step("mount /dev")?;
    mount_tmpfs(view.join("sys"), "mode=755")?;
    let cores = "sys/devices/system/cpu";
    [cores, "sys/fs"].into_iter().try_for_each(|path| make_folder(&view.join(path)))?;
    mount_bind(Path::new("/").join(cores), view.join(cores)).step("show the CPUs")?;
    mount_own(view, orders)?;
    let (settings, read_only) = (view.join("proc/sys"), MountFlags::BIND | MountFlags::RDONLY);
    mount_bind(&settings, &settings)
        .and_then(|()| mount_remount(&settings, read_only, ""))
        .step("make /proc/sys read-only")?;
    chdir("/").and(chroot(view)).step("enter the files")?;
    // The working directory is still outside, and leads to the agent's sockets.
    for (index, at) in orders.sockets.iter().enumerate() {
        mount_bind(&network::socket_path(index)[1..], at).step("show a socket")?;
    }
    chdir("/")?;

    let oom_score = File::options().write(true).open("/proc/self/oom_score_adj").ok();
    let (user, group) = (Uid::from_raw(UID), Gid::from_raw(GID));
    // The capabilities stay until the bounding set has been emptied with them.
    rustix::thread::set_keep_capabilities(true)?;
    set_thread_res_gid(group, group, group).step("change group")?;
    set_thread_res_uid(user, user, user).step("change user")?;
    let mut sets = rustix::thread::capabilities(None)?;
    sets.effective = sets.permitted;
    rustix::thread::set_capabilities(None, sets)?;
    Ok(oom_score)
}
