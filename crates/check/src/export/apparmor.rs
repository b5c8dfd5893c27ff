//! An AppArmor profile that allows what a jail does: no capability, no mount, plain sockets, and
//! writes only to the scratch folders and the writable grants.

use super::{APPARMOR_PROFILE as NAME, SCRATCH, Sandbox};

pub(super) fn profile(sandbox: &Sandbox<'_>) -> String {
    let grants = sandbox.binds().into_iter().filter(|bind| !bind.read_only).map(|bind| bind.target);
    let writable = SCRATCH.into_iter().chain(["/dev/shm"]).map(String::from).chain(grants);
    let writable: String =
        writable.map(|path| format!("  \"{}{{,/,/**}}\" wl,\n", escaped(&path))).collect();
    let tracing =
        if sandbox.plan.tracing { "trace, tracedby, read, readby" } else { "read, readby" };
    format!(
        "\
abi <abi/3.0>,

profile {NAME} flags=(attach_disconnected, mediate_deleted) {{
  /{{,**}} rmk,
  /** ix,
{writable}  /dev/{{null,zero,full,tty,console,ptmx,stdout,stderr,pts/*,mqueue/**}} w,
  owner /proc/[0-9]*/{{comm,fd/*,oom_score_adj,task/*/comm}} w,

  unix,
  network inet stream,
  network inet dgram,
  network inet6 stream,
  network inet6 dgram,
  network netlink raw,
  network netlink dgram,

  signal (receive),
  signal (send) peer={NAME},
  ptrace ({tracing}) peer={NAME},
  ptrace (readby),

  deny capability,
  deny mount,
  deny umount,
  deny pivot_root,
  deny /proc/{{kcore,keys,kmsg,sysrq-trigger}} rwmklx,
  deny /sys/{{firmware,kernel/security,kernel/debug}}/** rwmklx,
}}
"
    )
}

/// Every byte that could be a pattern, a variable or the end of the string, in octal.
fn escaped(path: &str) -> String {
    let escape = |byte: u8| match byte {
        _ if byte.is_ascii_alphanumeric() || b"/._-".contains(&byte) => char::from(byte).into(),
        _ => format!("\\{byte:03o}"),
    };
    path.bytes().map(escape).collect()
}
