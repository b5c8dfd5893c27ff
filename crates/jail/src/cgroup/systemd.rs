//! Asks systemd for a scope of our own, through `busctl`, which comes with it.

use std::io;
use std::process::{self, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::geteuid;

use super::locate::own_cgroups;

const PATIENCE: Duration = Duration::from_secs(3);

/// Moves this process into a new scope whose cgroup is delegated to it. systemd removes the
/// scope when its last process ends.
pub(super) fn enter_scope(name: &str) -> io::Result<()> {
    let unit = format!("{name}.scope");
    // By its full path, because `PATH` may lead into a workspace.
    let status = Command::new("/usr/bin/busctl")
        .arg(if geteuid().is_root() { "--system" } else { "--user" })
        .args(["--quiet", "--allow-interactive-authorization=no", "--timeout=3", "call"])
        .args(["org.freedesktop.systemd1", "/org/freedesktop/systemd1"])
        .args(["org.freedesktop.systemd1.Manager", "StartTransientUnit", "ssa(sv)a(sa(sv))"])
        .args([&unit, "fail", "3", "PIDs", "au", "1", &process::id().to_string()])
        .args(["Delegate", "b", "true", "CollectMode", "s", "inactive-or-failed", "0"])
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .status()?;
    // The call only queues the move.
    let deadline = Instant::now() + PATIENCE;
    while status.success() && Instant::now() < deadline {
        if own_cgroups().contains(&unit) {
            return Ok(());
        }
        sleep(Duration::from_micros(500));
    }
    Err(io::ErrorKind::TimedOut.into())
}
