//! An OCI bundle's `config.json`, for a runtime that root starts.

use std::path::Path;

use bulkhead_jail::layout::HOSTNAME;
use bulkhead_jail::{GID, UID};
use serde_json::{Map, Value, json};

use super::{Sandbox, seccomp, text, unless_empty, without_nulls};
use crate::formats::oci::CAPABILITY_SETS;

const SYSTEM_FOLDERS: [&str; 8] =
    ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc/alternatives", "/etc/ld.so.cache"];
const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const MASKED: &str = "/proc/acpi /proc/asound /proc/interrupts /proc/kallsyms /proc/kcore /proc/keys \
    /proc/latency_stats /proc/sched_debug /proc/scsi /proc/timer_list";
const READ_ONLY: [&str; 5] =
    ["/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"];
const PERIOD: u32 = 100_000;

/// A weight, of which others have 100, as shares, of which they have 1024.
pub(super) fn shares(weight: u32) -> u32 {
    weight * 1024 / 100
}

pub(super) fn config(sandbox: &Sandbox<'_>) -> Value {
    let limits = &sandbox.plan.limits;
    let mut variables = sandbox.variables();
    variables.entry("PATH".into()).or_insert_with(|| PATH.into());
    let namespaces = ["pid", "network", "ipc", "uts", "mount", "cgroup"];
    let quota = limits.millicpus.map(|millis| u64::from(millis) * u64::from(PERIOD) / 1000);
    without_nulls(json!({
        "ociVersion": "1.0.2",
        "hostname": HOSTNAME,
        "root": {"path": sandbox.rootfs.map_or("rootfs".into(), text), "readonly": true},
        "process": {
            "terminal": false,
            "args": unless_empty(sandbox.command.to_vec()).unwrap_or_else(|| vec!["sh".into()]),
            "cwd": sandbox.working_folder(),
            "env": variables.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>(),
            "user": {"uid": UID, "gid": GID},
            "capabilities": CAPABILITY_SETS.map(|set| (set.to_owned(), json!([]))).into_iter().collect::<Map<_, _>>(),
            "noNewPrivileges": true,
            "rlimits": [{"type": "RLIMIT_CORE", "soft": 0, "hard": 0}],
            "apparmorProfile": sandbox.apparmor(),
        },
        "mounts": mounts(sandbox),
        "linux": {
            "namespaces": namespaces.map(|kind| json!({"type": kind})),
            "maskedPaths": MASKED.split_whitespace().collect::<Vec<_>>(),
            "readonlyPaths": READ_ONLY,
            "resources": {
                "devices": [{"allow": false, "access": "rwm"}],
                "memory": {"limit": limits.memory, "swap": limits.memory, "reservation": limits.memory_soft},
                "cpu": {"quota": quota, "period": quota.map(|_| PERIOD), "shares": shares(limits.cpu_weight)},
                "pids": limits.pids.map(|limit| json!({"limit": limit})),
            },
            "seccomp": seccomp::profile(sandbox.plan.tracing),
        },
    }))
}

fn mounts(sandbox: &Sandbox<'_>) -> Vec<Value> {
    let fresh = |kind: &str, at: &str, options: &str| json!({"destination": at, "type": kind, "source": kind, "options": options.split(',').collect::<Vec<_>>()});
    // Not `rbind`: `ro` would not reach the mounts below.
    let bind = |source: &str, at: &str, read_only: bool| {
        let devices = (source != "/dev/null").then_some("nodev");
        json!({"destination": at, "type": "bind", "source": source, "options": ["bind", "nosuid", devices, if read_only { "ro" } else { "rw" }]})
    };
    let mut mounts = vec![
        fresh("proc", "/proc", "nosuid,nodev,noexec"),
        fresh("tmpfs", "/dev", "nosuid,mode=755,size=64k"),
        fresh("devpts", "/dev/pts", "nosuid,noexec,newinstance,ptmxmode=0666,mode=0620"),
    ];
    let system = SYSTEM_FOLDERS
        .into_iter()
        .filter(|path| sandbox.rootfs.is_none() && Path::new(path).exists());
    mounts.extend(system.map(|path| bind(path, path, true)));
    // runc gives a tmpfs the mode of the folder under it, so the owner is set as well.
    let scratch = format!(
        "nosuid,nodev,mode=1777,uid={UID},gid={GID},size={}",
        sandbox.plan.limits.tmpfs_bytes()
    );
    mounts.extend(
        sandbox
            .scratch()
            .into_iter()
            .chain(["/dev/shm"])
            .map(|folder| fresh("tmpfs", folder, &scratch)),
    );
    mounts.extend(
        sandbox
            .plan
            .limits
            .reveal
            .then(|| fresh("cgroup", "/sys/fs/cgroup", "nosuid,nodev,noexec,ro")),
    );
    mounts.extend(sandbox.binds().iter().map(|own| bind(&own.source, &own.target, own.read_only)));
    mounts
}
