//! Cgroups that hold other sandboxes besides their own, so that all share one set of limits.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, mkdirat};

use super::locate::LEAF;
use super::settings::Version;
use super::{Cgroups, open_at};
use crate::error::{Result, Step};

/// Where the sandbox itself goes, because a v2 cgroup cannot have both processes and children.
const OWN: &str = "sandbox";

impl Cgroups {
    /// Prepares for sandboxes within this one. It comes before init is born.
    pub fn make_room(&mut self) -> Result<()> {
        self.nests = true;
        let leaf = self.of_version(Version::V2).next().map(|group| {
            mkdirat(&group.folder, OWN, Mode::from_raw_mode(0o755))
                .and_then(|()| open_at(&group.folder, OWN, OFlags::DIRECTORY))
        });
        leaf.transpose().map(|leaf| self.leaf = leaf).step("create a cgroup")
    }

    pub fn paths(&self) -> Vec<PathBuf> {
        self.groups.iter().map(|group| group.path.clone()).collect()
    }
}

/// Moves this process, which has one thread, into another sandbox's cgroups. Those that it then
/// makes are within them.
pub fn join_as_supervisor(cgroups: &[PathBuf]) -> Result<()> {
    for folder in cgroups {
        let join = || {
            let mut file = folder.join("tasks");
            if !file.exists() {
                fs::create_dir_all(folder.join(LEAF))?;
                file = folder.join(LEAF).join("cgroup.procs");
            }
            fs::File::options().write(true).open(file)?.write_all(b"0")
        };
        join().step("come under the limits of the sandbox that asks")?;
    }
    Ok(())
}

/// A cgroup and all within it, in an order in which they can be removed.
pub(super) fn bottom_up(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let children = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    children.flat_map(|child| bottom_up(&child.path())).chain([folder.into()]).collect()
}
