//! `runsc`, rootless. The container's root is the sandbox's view, and its network is the jail's.

use std::process::Command;
use std::{fs, io};

use bulkhead_jail::layout::HOSTNAME;
use bulkhead_jail::monitor::{BRIDGE, VIEW};
use serde_json::json;

use crate::Step;
use crate::agent::IN_GVISOR;
use crate::bridge::Wire;

/// The wire is the container's standard input and output.
pub fn start(mut command: Command, kvm: bool) -> io::Result<Wire> {
    // The agent needs these to set up, and only within gVisor's own kernel.
    let capabilities =
        ["CAP_SYS_ADMIN", "CAP_SETUID", "CAP_SETGID", "CAP_SETFCAP", "CAP_SYS_RESOURCE"];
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
    command.args(kvm.then_some("--platform=kvm"));
    command.args(["--rootless", "--ignore-cgroups", "--network=host", "--root=/run/runsc"]);
    command.args(["--overlay2=none", "--file-access=shared", "--host-uds=open"]);
    let ((input, to_guest), (from_guest, output)) = (io::pipe()?, io::pipe()?);
    command.args(["run", "--bundle=/run", "sandbox"]).stdin(input).stdout(output);
    command.spawn().step("start runsc")?;
    Wire::new(from_guest.into(), to_guest.into())
}
