//! Freezes a sandbox, and clears up after a supervisor that was killed.

use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant};
use std::{fs, io};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde::{Deserialize, Serialize};

use super::locate::FREEZER;
use super::settings::Version;
use super::{Cgroups, Group, PREFIX};
use crate::processes::Process;

/// A process that waits in the kernel is not reported as frozen, but runs no code either.
const FREEZE_PATIENCE: Duration = Duration::from_secs(2);
const EXIT_PATIENCE: Duration = Duration::from_secs(30);

/// The file that freezes a cgroup, and the values that thaw and freeze it.
fn switch(version: Version) -> (&'static str, [&'static str; 2]) {
    match version {
        Version::V1 => ("freezer.state", ["THAWED", "FROZEN"]),
        Version::V2 => ("cgroup.freeze", ["0", "1"]),
    }
}

fn write(folder: &Path, version: Version, on: bool) -> io::Result<()> {
    let (file, values) = switch(version);
    let mut file = fs::File::options().write(true).open(folder.join(file))?;
    io::Write::write_all(&mut file, values[usize::from(on)].as_bytes())
}

impl Cgroups {
    /// `None` where there is no freezer.
    pub fn freeze(&self, on: bool) -> Option<io::Result<()>> {
        let freezes =
            |it: &&Group| it.hierarchy.version == Version::V2 || it.hierarchy.name == FREEZER;
        let group = self.groups.iter().find(freezes).filter(|_| self.pausable)?;
        let is_frozen = || match group.hierarchy.version {
            Version::V1 => group.read("freezer.state").starts_with("FROZEN"),
            Version::V2 => group.read("cgroup.events").contains("frozen 1"),
        };
        Some(write(&group.path, group.hierarchy.version, on).map(|()| {
            let start = Instant::now();
            while on && !is_frozen() && start.elapsed() < FREEZE_PATIENCE {
                sleep(Duration::from_micros(100).max(start.elapsed() / 4));
            }
        }))
    }

    pub fn remains(&self, init: Option<Pid>) -> Remains {
        let init = init.and_then(Process::on_host).map(|it| (it.pid.as_raw_pid(), it.started));
        Remains { boot: boot(), init, cgroups: self.paths() }
    }
}

/// What a jail leaves when its supervisor is killed: cgroups, and processes if it was frozen.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Remains {
    boot: String,
    /// Init's number and start time, which no later process shares.
    init: Option<(i32, u64)>,
    cgroups: Vec<PathBuf>,
}

impl Remains {
    /// Ends the processes, waits for them, and removes the cgroups.
    pub fn clear(&self) {
        if self.boot != boot() {
            return;
        }
        let init = self.init.and_then(|(pid, started)| {
            let pid = Pid::from_raw(pid)?;
            let pidfd = pidfd_open(pid, PidfdFlags::empty()).ok()?;
            (Process::on_host(pid)?.started == started).then_some(pidfd)
        });
        let is_ours = |it: &&PathBuf| {
            it.file_name().is_some_and(|name| name.to_string_lossy().starts_with(PREFIX))
        };
        let cgroups = || self.cgroups.iter().filter(is_ours);
        if let Some(init) = &init {
            _ = pidfd_send_signal(init, Signal::KILL);
            cgroups().for_each(|folder| _ = write(folder, Version::V1, false));
            _ = poll(
                &mut [PollFd::new(init, PollFlags::IN)],
                EXIT_PATIENCE.try_into().ok().as_ref(),
            );
        }
        cgroups().flat_map(|it| super::nest::bottom_up(it)).for_each(|it| _ = fs::remove_dir(it));
    }
}

fn boot() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().into()
}
