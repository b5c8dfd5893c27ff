//! An AppArmor profile that allows what a jail does: no capability, no mount, plain sockets, and
//! writes only to the scratch folders and the writable grants.

use std::path::Path;

use bulkhead_jail::apparmor::Profile;

use super::{APPARMOR_PROFILE, SCRATCH, Sandbox};

pub(super) fn profile(sandbox: &Sandbox<'_>) -> String {
    let binds = sandbox.binds();
    let grants = binds.iter().filter(|bind| !bind.read_only).map(|bind| &*bind.target);
    let writable = SCRATCH.into_iter().chain(["/dev/shm"]).chain(grants).map(Path::new);
    let profile = Profile::for_container(APPARMOR_PROFILE, writable, sandbox.plan.tracing);
    format!("{}\n{}", Profile::ABI, profile.text)
}
