//! AppArmor profiles, and confining commands by one that the host has loaded.
//!
//! Loading a profile needs privilege, so a start never does. It takes the profile that was made for
//! its very layout if that is loaded, and otherwise a general one.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use bulkhead_plan::Access;

use crate::error::{Result, Step};
use crate::layout::{Cover, Layout};

const ATTRIBUTES: &str = "/proc/thread-self/attr/apparmor";

/// A profile for a sandbox's commands.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Profile {
    /// The name that it is loaded under.
    pub name: String,
    /// Its source, without the line that names the ABI.
    pub text: String,
}

impl Profile {
    /// The line that a file of profiles starts with.
    pub const ABI: &str = "abi <abi/3.0>,\n";

    /// One that fits any plan, and so cannot name the paths that may be written to.
    pub fn general(tracing: bool) -> Self {
        let name = if tracing { "bulkhead-jail-tracing" } else { "bulkhead-jail" };
        Self::named(name, "  /{,**} wl,\n", tracing)
    }

    /// One that allows writes only where `layout` does. Its name follows from its rules.
    pub fn of(layout: &Layout, tracing: bool) -> Self {
        let writable = layout.covers.iter().filter(|cover| match &cover.what {
            Cover::Grant(grant) => grant.access == Access::ReadWrite || is_socket(&grant.source),
            other => matches!(
                other,
                Cover::Scratch(_)
                    | Cover::Capped(_)
                    | Cover::Cache(_)
                    | Cover::Own(..)
                    | Cover::Review(_)
            ),
        });
        let rules =
            writes(writable.map(|cover| &*cover.at).collect::<BTreeSet<_>>()) + "  /dev/** w,\n";
        // FNV-1a. It only tells profiles apart: none is loaded but by root.
        let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        let hash = Self::named("", &rules, tracing).text.bytes().fold(0xcbf2_9ce4_8422_2325, step);
        Self::named(&format!("bulkhead-plan-{hash:016x}"), &rules, tracing)
    }

    /// One under `name` that allows writes beneath each of `writable`, and to the usual devices.
    pub fn for_container<'a>(
        name: &str,
        writable: impl IntoIterator<Item = &'a Path>,
        tracing: bool,
    ) -> Self {
        let devices = "  /dev/{null,zero,full,tty,console,ptmx,stdout,stderr,pts/*,mqueue/**} w,\n";
        Self::named(name, &(writes(writable) + devices), tracing)
    }

    /// A whole file, which lets `program` make user namespaces where AppArmor restricts them.
    pub fn for_namespaces(program: &Path) -> String {
        let program = escaped(program);
        format!(
            "abi <abi/4.0>,\n\nprofile bulkhead-userns \"{program}\" flags=(unconfined) {{\n  userns,\n}}\n"
        )
    }

    fn named(name: &str, writes: &str, tracing: bool) -> Self {
        let tracing = if tracing { "trace, tracedby, read, readby" } else { "read, readby" };
        let text = format!(
            "\
profile {name} flags=(attach_disconnected, mediate_deleted) {{
  /{{,**}} rmk,
  /** ix,
{writes}  owner /proc/[0-9]*/{{comm,fd/*,oom_score_adj,task/*/comm}} w,

  unix,
  network inet stream,
  network inet dgram,
  network inet6 stream,
  network inet6 dgram,
  network netlink raw,
  network netlink dgram,

  signal (receive),
  signal (send) peer={name},
  ptrace ({tracing}) peer={name},
  ptrace (readby),

  deny capability,
  deny mount,
  deny umount,
  deny pivot_root,
  deny /proc/{{kcore,keys,kmsg,sysrq-trigger,iomem,ioports}} rwmklx,
  deny /sys/{{firmware,kernel/security,kernel/debug}}/** rwmklx,
}}
"
        );
        Self { name: name.into(), text }
    }
}

fn is_socket(path: &Path) -> bool {
    use std::os::unix::fs::FileTypeExt;
    path.metadata().is_ok_and(|found| found.file_type().is_socket())
}

fn writes<'a>(paths: impl IntoIterator<Item = &'a Path>) -> String {
    paths.into_iter().map(|path| format!("  \"{}{{,/,/**}}\" wl,\n", escaped(path))).collect()
}

/// Every byte that could be a pattern, a variable or the end of the string, in octal.
fn escaped(path: &Path) -> String {
    let escape = |byte: &u8| match byte {
        _ if byte.is_ascii_alphanumeric() || b"/._-".contains(byte) => char::from(*byte).into(),
        _ => format!("\\{byte:03o}"),
    };
    path.as_os_str().as_bytes().iter().map(escape).collect()
}

fn tell_kernel(attribute: &str, words: &str) -> io::Result<()> {
    File::options()
        .write(true)
        .open(format!("{ATTRIBUTES}/{attribute}"))?
        .write_all(words.as_bytes())
}

/// Whether this host's kernel has AppArmor switched on.
pub fn is_enabled() -> bool {
    std::fs::read("/sys/module/apparmor/parameters/enabled").is_ok_and(|it| it.starts_with(b"Y"))
}

/// The tightest profile that is loaded and that we may change to.
pub(crate) fn choose(layout: &Layout, tracing: bool) -> Option<String> {
    // A monitor and a build need more than a command does.
    if !is_enabled() || layout.monitor.is_some() || layout.build_root.is_some() {
        return None;
    }
    let own = layout.bare.is_none().then(|| Profile::of(layout, tracing));
    let mut names = own.into_iter().chain([Profile::general(tracing)]).map(|profile| profile.name);
    names.find(|name| tell_kernel("current", &format!("permprofile {name}")).is_ok())
}

/// Has every program that this process or its forks execute start under the profile `name`.
pub(crate) fn confine_commands(name: &str) -> Result<()> {
    tell_kernel("exec", &format!("exec {name}"))
        .step(format_args!("take the AppArmor profile {name}"))
}
