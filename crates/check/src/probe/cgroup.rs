//! The limits of the process's cgroup and of those above it, as far as they show.

use std::fs;
use std::path::{Path, PathBuf};

use super::{known, unknown};
use crate::workload::{Fact, Workload};

/// Version 1 shows "no limit" on memory as a number above this.
const UNLIMITED: f64 = 1e18;

pub(super) fn limits(workload: &mut Workload) {
    let read = |name| fs::read_to_string(format!("/proc/self/{name}")).unwrap_or_default();
    let (groups, mounts) = (read("cgroup"), read("mountinfo"));
    let find = |controller, amount| limit(&groups, &mounts, controller, amount);
    workload.memory = find("memory", memory);
    workload.cpus = find("cpu", cpus);
    workload.pids = find("pids", |group| number(group, "pids.max", 0));
}

fn number(group: &Path, file: &str, word: usize) -> Option<f64> {
    let text = fs::read_to_string(group.join(file)).ok()?;
    text.split_whitespace()
        .nth(word)?
        .parse()
        .ok()
        .filter(|amount| (0.0..UNLIMITED).contains(amount))
}

fn memory(group: &Path) -> Option<f64> {
    number(group, "memory.max", 0).or_else(|| number(group, "memory.limit_in_bytes", 0))
}

fn cpus(group: &Path) -> Option<f64> {
    let of_v1 = || number(group, "cpu.cfs_quota_us", 0).zip(number(group, "cpu.cfs_period_us", 0));
    let (quota, period) =
        number(group, "cpu.max", 0).zip(number(group, "cpu.max", 1)).or_else(of_v1)?;
    Some(quota / period)
}

fn limit(
    groups: &str,
    mounts: &str,
    controller: &str,
    amount: fn(&Path) -> Option<f64>,
) -> Fact<f64> {
    let Some((top, own)) = locate(groups, mounts, controller).filter(|(_, own)| own.is_dir())
    else {
        return unknown("its cgroup is hidden");
    };
    let least = own
        .ancestors()
        .take_while(|group| group.starts_with(&top))
        .filter_map(amount)
        .reduce(f64::min);
    // Of a hierarchy's groups, only the root has the first file or lacks the second.
    let sees_root = top.join("release_agent").exists()
        || top.join("cgroup.controllers").exists() && !top.join("cgroup.type").exists();
    match least {
        Some(least) => known(least),
        None if sees_root => Fact::Unset,
        None => unknown("its own cgroup has none, and those above it are hidden"),
    }
}

/// Where the controller's hierarchy is mounted, and our group in it.
fn locate(groups: &str, mounts: &str, controller: &str) -> Option<(PathBuf, PathBuf)> {
    let has = |list: &str| list.split(',').any(|own| own == controller);
    let mut entries = groups.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    let (list, path) = entries
        .clone()
        .find(|(list, _)| has(list))
        .or_else(|| entries.find(|(list, _)| list.is_empty()))?;
    mounts.lines().rev().find_map(|line| {
        let (fields, filesystem) = line.split_once(" - ")?;
        let fits = match filesystem.split(' ').collect::<Vec<_>>()[..] {
            ["cgroup", _, options] => has(options),
            ["cgroup2", ..] => list.is_empty(),
            _ => false,
        };
        let mut fields = fields.split(' ').skip(3);
        let (root, top) = (fields.next()?, Path::new(fields.next()?));
        let below = Path::new(path).strip_prefix(root).ok().filter(|_| fits)?;
        Some((top.to_owned(), top.join(below)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_group_of_version_2_counts_and_a_hidden_parent_is_unknown() {
        let top = tempfile::tempdir().unwrap();
        fs::create_dir_all(top.path().join("a/b")).unwrap();
        let write = |name, text| fs::write(top.path().join(name), text).unwrap();
        write("cgroup.controllers", "cpu memory");
        write("a/cpu.max", "50000 100000\n");
        write("a/b/cpu.max", "200000 100000\n");
        write("a/b/memory.max", "max\n");
        let mounts = format!("30 20 0:26 / {} rw - cgroup2 cgroup2 rw", top.path().display());
        assert_eq!(limit("0::/a/b", &mounts, "cpu", cpus).value(), Some(&0.5));
        assert!(limit("0::/a/b", &mounts, "memory", memory).is_unset());
        write("cgroup.type", "domain");
        assert!(matches!(limit("0::/a/b", &mounts, "memory", memory), Fact::Unknown(..)));
        assert!(matches!(limit("0::/a/b", "", "cpu", cpus), Fact::Unknown(..)));
    }
}
