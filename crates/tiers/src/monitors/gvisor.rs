//! `runsc`, rootless. The container's root is the sandbox's view, and its network is the jail's.

use std::fs;
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsFd;
use std::process::Command;

use bulkhead_jail::layout::HOSTNAME;
use bulkhead_jail::monitor::{BRIDGE, VIEW};
use serde_json::json;

use crate::Step;
use crate::agent::IN_GVISOR;
use crate::bridge::{BOOT_TIME, Wire};
use crate::waits::Waits;

const ARGUMENTS: &str = "--rootless --ignore-cgroups --network=host --root=/run/runsc \
    --overlay2=none --file-access=shared --host-uds=open run --bundle=/run sandbox";
const UNKNOWN_FLAG: i32 = 2;

/// The wire is the container's standard input and output.
pub fn start(command: impl Fn() -> io::Result<Command>, kvm: bool) -> io::Result<Wire> {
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
    for no_direct_access in [Some("--directfs=false"), None] {
        let ((input, to_guest), (mut from_guest, output)) = (io::pipe()?, io::pipe()?);
        let mut runsc = command()?;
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
