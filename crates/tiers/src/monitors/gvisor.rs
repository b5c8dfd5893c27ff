//! `runsc`, rootless. The container's root is the sandbox's view, and its network is the jail's.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use bulkhead_jail::layout::HOSTNAME;
use bulkhead_jail::monitor::{BRIDGE, VIEW};
use bulkhead_sys::guest;
use memchr::memmem;
use object::elf::FileHeader64;
use object::read::elf::{FileHeader, SectionHeader};
use object::{LittleEndian, ReadCache};
use rustix::process::{getgid, getuid};
use serde_json::json;

use super::{hand_down, widen_descriptor_table};
use crate::Step;
use crate::agent::IN_GVISOR;
use crate::bridge::{BOOT_TIME, Wire};
use crate::waits::Waits;

const ARGUMENTS: &str = "--rootless --ignore-cgroups --network=host --root=/run/runsc \
    --overlay2=none --file-access=shared --host-uds=open run --bundle=/run sandbox";
const UNKNOWN_FLAG: i32 = 2;
/// The zeroth argument of a copy of Bulkhead that is to [`become_runsc`].
pub const STARTER: &str = "bulkhead-starter";

/// The wire is the container's standard input and output.
pub fn start(
    command: impl Fn(&Path) -> io::Result<Command>,
    program: &Path,
    kvm: bool,
) -> io::Result<Wire> {
    // The agent needs these to set up, and only within gVisor's own kernel.
    let capabilities = [
        "CAP_SYS_ADMIN",
        "CAP_SETUID",
        "CAP_SETGID",
        "CAP_SETFCAP",
        "CAP_SYS_RESOURCE",
        "CAP_DAC_OVERRIDE",
    ];
    let bind = |source: &str, at: &str, access: &str| json!({"type": "bind", "source": source, "destination": at, "options": ["rbind", access]});
    let specification = json!({
        "ociVersion": "1.0.2",
        "root": {"path": VIEW},
        "hostname": HOSTNAME,
        "process": {
            "args": [IN_GVISOR],
            "cwd": "/",
            "user": {"uid": 0, "gid": 0},
            "capabilities": {"bounding": capabilities, "effective": capabilities, "permitted": capabilities},
        },
        // Unless it is named, runsc would put a private folder in place of an empty `/tmp`.
        "mounts": [bind(BRIDGE, IN_GVISOR, "ro"), bind(&format!("{VIEW}/tmp"), "/tmp", "rw")],
        "linux": {"namespaces": [{"type": "pid"}, {"type": "mount"}, {"type": "ipc"}, {"type": "uts"}]},
    });
    fs::write("/run/config.json", specification.to_string()).step("describe the container")?;

    // Each release's default platform is its fastest that needs no KVM.
    let platform = kvm.then_some("--platform=kvm");
    // With direct access, gVisor's kernel would change files from a mount namespace that lacks our
    // covers, and could rename a hidden file. Early releases have neither that nor the flag.
    let attempts = [Some("--directfs=false"), None];
    for no_direct_access in attempts.into_iter().skip(predates_direct_access(program).into()) {
        let ((input, to_guest), (mut from_guest, output)) = (io::pipe()?, io::pipe()?);
        let mut runsc = command(BRIDGE.as_ref())?;
        runsc.arg0(STARTER).arg(program);
        runsc.args(no_direct_access).args(platform).args(ARGUMENTS.split(' '));
        let mut child = runsc.stdin(input).stdout(output).spawn().step("start runsc")?;
        drop(runsc);
        let mut waits = Waits::default();
        waits.input((), from_guest.as_fd());
        waits.wait(Some(BOOT_TIME))?.first().ok_or(ErrorKind::TimedOut).step("start runsc")?;
        // The agent's first act is to write one byte.
        if from_guest.read(&mut [0])? == 1 {
            return Wire::new(from_guest.into(), to_guest.into());
        }
        if child.wait()?.code() != Some(UNKNOWN_FLAG) {
            break;
        }
    }
    Err(ErrorKind::UnexpectedEof.into())
}

/// Makes the namespaces for which a rootless `runsc` would start a second copy of itself.
pub fn become_runsc() -> io::Result<()> {
    let (user, group) = (getuid().as_raw(), getgid().as_raw());
    guest::unshare_user().and_then(|()| guest::unshare_mounts()).step("create the namespaces")?;
    fs::write("/proc/self/setgroups", "deny")
        .and_then(|()| fs::write("/proc/self/uid_map", format!("0 {user} 1")))
        .and_then(|()| fs::write("/proc/self/gid_map", format!("0 {group} 1")))
        .step("map the user")?;
    // A child's table is only as wide as the highest descriptor that is open at its fork.
    let high = widen_descriptor_table();
    high.iter().try_for_each(|fd| hand_down(fd).map(drop))?;
    let mut words = std::env::args_os().skip(1);
    Err(Command::new(words.next().unwrap_or_default()).args(words).exec()).step("start runsc")
}

/// Whether the file has the name of one of runsc's flags, and not that of the other. This only
/// saves a start that would fail: the agent refuses direct access in any case.
fn predates_direct_access(program: &Path) -> bool {
    let names = |flag: &str| {
        let file = File::open(program).ok()?;
        let data = &ReadCache::new(&file);
        let sections = FileHeader64::parse(data).ok()?.sections(LittleEndian, data).ok()?;
        let (_, constants) = sections.section_by_name(LittleEndian, b".rodata")?;
        let (start, length) = constants.file_range(LittleEndian)?;
        let mut part = vec![0; 64 << 10];
        for at in (start..start.checked_add(length)?).step_by(part.len() - flag.len()) {
            file.read_exact_at(&mut part, at).ok()?;
            if memmem::find(&part, flag.as_bytes()).is_some() {
                return Some(true);
            }
        }
        Some(false)
    };
    names("directfs") == Some(false) && names("host-uds") == Some(true)
}
