//! Who the sandbox is: uid 1000 inside, and never root on the host.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use bulkhead_sys::spawn::Holder;
use rustix::process::{Pid, getegid, geteuid};

/// The user inside.
pub const UID: u32 = 1000;
/// The group inside.
pub const GID: u32 = 1000;

/// The start of a range that neither distributions nor container managers hand out.
const UNCLAIMED_IDS: u32 = 0x7000_0000;
const NOBODY: u32 = 65534;

/// The user and the group inside. A build's are numbered 0, and are no more on the host for that.
pub(crate) fn inside(build: bool) -> (u32, u32) {
    if build { (0, 0) } else { (UID, GID) }
}

/// The host user behind the sandbox's.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Identity {
    /// The caller itself.
    Caller,
    /// The caller is root, so a user and group with this number, which owns nothing.
    Stranger(u32),
}

impl Identity {
    pub fn choose(init: Pid) -> io::Result<Self> {
        if !geteuid().is_root() {
            return Ok(Self::Caller);
        }
        let map = fs::read_to_string("/proc/self/uid_map")?;
        let numbers: Vec<u32> = map.split_whitespace().filter_map(|n| n.parse().ok()).collect();
        Ok(match numbers[..] {
            // Init's pid keeps live sandboxes from sharing the kernel's per-user quotas.
            [0, 0, u32::MAX] => Self::Stranger(UNCLAIMED_IDS + init.as_raw_pid().unsigned_abs()),
            // Root in name only, as in a rootless container.
            _ if numbers.chunks(3).any(|range| matches!(range, [0, (1..), _])) => Self::Caller,
            _ => Self::Stranger(NOBODY),
        })
    }

    /// Maps the sandbox's one user and group in init's namespace.
    pub fn map(self, init: Pid, build: bool) -> io::Result<()> {
        let (uid, gid) = match self {
            Self::Stranger(id) => (id, id),
            Self::Caller => {
                write(init, "setgroups", "deny")?;
                (geteuid().as_raw(), getegid().as_raw())
            }
        };
        let (user, group) = inside(build);
        write(init, "uid_map", &format!("{user} {uid} 1"))?;
        write(init, "gid_map", &format!("{group} {gid} 1"))
    }
}

/// Makes the user namespaces for a root caller's idmapped mounts.
#[derive(Debug)]
pub(crate) struct Lender {
    stranger: u32,
    namespaces: BTreeMap<(u32, u32), (OwnedFd, Holder)>,
}

impl Lender {
    pub fn new(stranger: u32) -> Self {
        Self { stranger, namespaces: BTreeMap::new() }
    }

    /// The one in which the files of `owner` are the stranger's.
    pub fn namespace(&mut self, owner: (u32, u32)) -> io::Result<BorrowedFd<'_>> {
        let (namespace, _) = match self.namespaces.entry(owner) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let holder = Holder::new()?;
                write(holder.pid(), "uid_map", &lending_map(owner.0, self.stranger))?;
                write(holder.pid(), "gid_map", &lending_map(owner.1, self.stranger))?;
                let namespace = File::open(format!("/proc/{}/ns/user", holder.pid().as_raw_pid()))?;
                new.insert((namespace.into(), holder))
            }
        };
        Ok(OwnedFd::as_fd(namespace))
    }
}

/// Other ids keep their numbers, because the kernel refuses every write to an unmapped file.
fn lending_map(owner: u32, stranger: u32) -> String {
    let mut map = format!("{owner} {stranger} 1\n");
    let end = stranger.min(UNCLAIMED_IDS);
    for (first, end) in [(0, owner.min(end)), (owner.saturating_add(1), end)] {
        if first < end {
            map += &format!("{first} {first} {}\n", end - first);
        }
    }
    map
}

fn write(process: Pid, file: &str, text: &str) -> io::Result<()> {
    let path = format!("/proc/{}/{file}", process.as_raw_pid());
    File::options().write(true).open(path)?.write_all(text.as_bytes())
}
