//! The running process as a workload. This reads its own state and dials nothing.

mod cgroup;
mod network;

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use bulkhead_sys::probe::Call;
use rustix::fs::{Access, StatVfsMountFlags};

use crate::report::{Finding, Report};
use crate::rules::{self, docker_socket};
use crate::seccomp::USER_NAMESPACES;
use crate::text::{Place, Text};
use crate::workload::{Capabilities, Fact, Format, MountSource, Seccomp, User, Variable, Workload};

/// By their numbers.
const CAPABILITIES: &str = "CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID KILL SETGID SETUID \
    SETPCAP LINUX_IMMUTABLE NET_BIND_SERVICE NET_BROADCAST NET_ADMIN NET_RAW IPC_LOCK IPC_OWNER \
    SYS_MODULE SYS_RAWIO SYS_CHROOT SYS_PTRACE SYS_PACCT SYS_ADMIN SYS_BOOT SYS_NICE SYS_RESOURCE \
    SYS_TIME SYS_TTY_CONFIG MKNOD LEASE AUDIT_WRITE AUDIT_CONTROL SETFCAP MAC_OVERRIDE MAC_ADMIN \
    SYSLOG WAKE_ALARM BLOCK_SUSPEND AUDIT_READ PERFMON BPF CHECKPOINT_RESTORE";
const SYS_ADMIN: u64 = 1 << 21;
/// The kernel gives its first namespaces these inode numbers.
const FIRST_NAMESPACES: [(&str, &str, u64); 3] =
    [("PID", "pid", 0xefff_fffc), ("IPC", "ipc", 0xefff_ffff), ("UTS", "uts", 0xefff_fffe)];
const CALLS: [(&str, Call); 9] = [
    ("ptrace", Call::Ptrace),
    ("keyctl", Call::Keyctl),
    ("add_key", Call::AddKey),
    ("unshare", Call::Unshare),
    ("mount", Call::Mount),
    ("pivot_root", Call::PivotRoot),
    ("chroot", Call::Chroot),
    (USER_NAMESPACES, Call::Clone),
    (USER_NAMESPACES, Call::Clone3),
];

/// Reports which protections hold around the calling process.
pub fn probe() -> Report {
    let here = Place::default();
    let mut workload = Workload::new(Format::Live, "this process".into(), &here);
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let field = |name: &str| {
        status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).map(str::trim)
    };
    if status.is_empty() {
        workload.doubt(
            "cap-drop privileged host-namespaces host-paths docker-socket",
            NO_PROC.into(),
            &here,
        );
    }
    identity(&mut workload);
    let set = |name| field(name).and_then(|bits| u64::from_str_radix(bits, 16).ok()).unwrap_or(0);
    let bits = ["CapPrm", "CapInh", "CapBnd"].map(set).into_iter().fold(0, |all, own| all | own);
    let held =
        CAPABILITIES.split_whitespace().enumerate().filter(|(number, _)| bits >> number & 1 == 1);
    workload.capabilities = Capabilities::exactly(
        &held.map(|(_, name)| Text::new(name, &here)).collect::<Vec<_>>(),
        &here,
    );
    workload.privileged = known(set("CapPrm") & SYS_ADMIN != 0 && !workload.remapped);
    workload.no_new_privileges = told(rustix::thread::no_new_privs());
    workload.read_only =
        told(rustix::fs::statvfs("/").map(|root| root.f_flag.contains(StatVfsMountFlags::RDONLY)));
    workload.seccomp = if field("Seccomp") == Some("0") {
        known(Seccomp::Unconfined)
    } else {
        told(reachable_calls())
    };
    workload.apparmor = apparmor();
    workload.runtime =
        if Path::new("/proc/gvisor").exists() { known("gvisor".into()) } else { Fact::Unset };
    for (name, file, first) in FIRST_NAMESPACES {
        workload.namespaces.push((
            name,
            told(fs::metadata(format!("/proc/self/ns/{file}")).map(|own| own.ino() == first)),
        ));
    }
    workload.namespaces.push(("network", network::is_the_hosts()));
    workload.egress = network::egress();
    cgroup::limits(&mut workload);
    within_reach(&mut workload);
    // A sandbox may hold handles that only look like keys, so these are no more than warnings.
    let variable = |(name, value): (std::ffi::OsString, std::ffi::OsString)| Variable {
        set_apart: true,
        ..Variable::new(&name.to_string_lossy().into(), Text::new(&value.to_string_lossy(), &here))
    };
    workload.variables = std::env::vars_os().map(variable).collect();
    Report {
        findings: rules::findings(&workload).into_iter().map(reworded).collect(),
        ..Report::default()
    }
}

const NO_PROC: &str = "`/proc` is not here to be read";

fn known<T>(value: T) -> Fact<T> {
    Fact::Is(value, Place::default())
}

fn unknown<T>(why: impl Into<String>) -> Fact<T> {
    Fact::Unknown(why.into(), Place::default())
}

fn told<T>(answer: Result<T, impl std::fmt::Display>) -> Fact<T> {
    answer.map_or_else(|cause| unknown(format!("the kernel does not tell: {cause}")), known)
}

/// The host's root owns the kernel's own files, so their owner here is who root is mapped to.
fn identity(workload: &mut Workload) {
    let (uid, root) =
        (rustix::process::geteuid().as_raw(), fs::metadata("/proc/version").map(|file| file.uid()));
    let overflow = fs::read_to_string("/proc/sys/kernel/overflowuid")
        .ok()
        .and_then(|text| text.trim().parse().ok())
        .unwrap_or(65534);
    workload.remapped = root.as_ref().is_ok_and(|root| *root == overflow);
    let is_root = !workload.remapped && root.is_ok_and(|root| root == uid);
    workload.user = known(User::Id(if is_root { 0 } else { uid.into() }));
}

fn reachable_calls() -> rustix::io::Result<Seccomp> {
    let mut names = Vec::new();
    for (name, call) in CALLS {
        if call.is_reachable()? && !names.contains(&name) {
            names.push(name);
        }
    }
    Ok(Seccomp::Allows(names))
}

fn apparmor() -> Fact<String> {
    let label = fs::read_to_string("/proc/self/attr/apparmor/current").unwrap_or_default();
    let enforced = label.trim().strip_suffix(" (enforce)").or(label.trim().strip_suffix(" (kill)"));
    enforced.map_or(Fact::Unset, |name| known(name.into()))
}

/// Engines' sockets, disks and kernel controls that this user could open. None is opened.
fn within_reach(workload: &mut Workload) {
    let can = |path: &Path, access| rustix::fs::access(path, access).is_ok();
    let (home, uid) =
        (std::env::var("HOME").unwrap_or_default(), rustix::process::getuid().as_raw().to_string());
    let usual =
        docker_socket::SOCKETS.iter().map(|path| path.replace('*', &uid).replace('~', &home));
    let mounts = fs::read_to_string("/proc/self/mountinfo").unwrap_or_default();
    let mounted = mounts.lines().filter_map(|line| {
        let mut fields = line.split(' ').skip(3);
        let (source, target) = (fields.next()?, fields.next()?);
        (docker_socket::names_a_socket(source) || docker_socket::names_a_socket(target))
            .then(|| target.replace("\\040", " "))
    });
    let sockets = usual
        .chain(["/var/run/docker.sock".into()])
        .chain(mounted)
        .filter_map(|path| fs::canonicalize(path).ok());
    for path in sockets.collect::<std::collections::BTreeSet<_>>() {
        if path.metadata().is_ok_and(|file| file.file_type().is_socket())
            && can(&path, Access::WRITE_OK)
        {
            workload.mount(
                MountSource::Host("/run/docker.sock".into()),
                &path.to_string_lossy(),
                false,
                &Place::default(),
            );
        }
    }
    let devices = fs::read_dir("/dev").into_iter().flatten().flatten();
    let disk = devices
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_block_device()))
        .map(|entry| entry.path())
        .filter(|path| can(path, Access::READ_OK))
        .min();
    let control = Some(Path::new("/proc/sys/kernel/core_pattern").to_owned())
        .filter(|path| can(path, Access::WRITE_OK));
    for path in disk.into_iter().chain(control) {
        let path = path.to_string_lossy();
        workload.mount(MountSource::Host(path.to_string()), &path, false, &Place::default());
    }
}

/// Rules speak of what a file mounts. A process only knows what it can reach.
fn reworded(mut finding: Finding) -> Finding {
    if finding.rule == "host-paths" {
        finding.message = finding
            .message
            .replace("it mounts", "it can reach")
            .replace("no sensitive host path is mounted", "no disk or kernel control is in reach");
    }
    finding
}
