//! Bulkhead's own files in a sandbox: its binary, as a worker or a client, and compiled code.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, fs};

use bulkhead_jail::Launcher;
use bulkhead_jail::layout::{Cover, Grant};
use bulkhead_plan::{Access, Mount, Plan};

use crate::error::{Error, Result, Step};
use crate::files::View;

/// Where a sandbox that is shown the `bulkhead` binary has it.
pub const BINARY: &str = "/.bulkhead/bin/bulkhead";

static THIS_IS_BULKHEAD: AtomicBool = AtomicBool::new(false);

/// Says that this program is the `bulkhead` binary.
pub fn this_is_bulkhead() {
    THIS_IS_BULKHEAD.store(true, Ordering::Relaxed);
}

/// The `bulkhead` binary on the host.
pub fn binary(launcher: &Launcher) -> Result<PathBuf> {
    match launcher {
        Launcher::Binary(path) => Ok(path.clone()),
        _ if THIS_IS_BULKHEAD.load(Ordering::Relaxed) => env::current_exe().step("find Bulkhead"),
        _ => Err(Error::Refused("running code needs the `bulkhead` binary as the launcher".into())),
    }
}

/// Adds that binary to a plan, at [`BINARY`].
pub fn show_binary(plan: &mut Plan, launcher: &Launcher) -> Result<()> {
    if !shows_binary(plan) {
        plan.own.push(Mount::new(binary(launcher)?, BINARY, Access::ReadOnly));
    }
    Ok(())
}

pub(crate) fn shows_binary(plan: &Plan) -> bool {
    plan.own.iter().any(|file| file.target.as_os_str() == BINARY)
}

/// Shows them, read-only whatever they ask for. They may be part of Bulkhead's state, so this
/// comes after the check that no grant is.
pub(crate) fn show(files: &[Mount], view: &mut View) -> Result<()> {
    for Mount { source, target, .. } in files {
        let real = fs::canonicalize(source).step_on("find", source)?;
        let mode = fs::metadata(&real).step_on("find", source)?.mode();
        let mut grant = Grant::new(real, Access::ReadOnly);
        // The owner's rights cost root's sandbox a namespace, and are seldom needed.
        grant.as_owner = (mode >> 6) & !mode & 0o5 != 0;
        view.lend(grant, target, Cover::Grant);
    }
    Ok(())
}
