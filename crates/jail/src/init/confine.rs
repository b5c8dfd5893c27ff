//! The last steps before any request is served. Commands inherit all of it.

use std::os::fd::AsFd;

use bulkhead_sys::landlock::{Abi, Allow, Ruleset};
use bulkhead_sys::seccomp::Listener;
use rustix::io::Errno;
use rustix::thread::{
    CapabilitySet, CapabilitySets, remove_capability_from_bounding_set, set_capabilities,
    set_no_new_privs,
};

use super::calls;
use crate::error::{Result, Step};
use crate::message::Setup;
use crate::seccomp::{filter, nesting};

/// The Landlock rules, gathered while the mounts are made. Empty on a host without Landlock.
pub(super) struct Wall(Option<Ruleset>);

impl Wall {
    pub fn new(promised: bool) -> Result<Self> {
        let make = || Abi::probe().ok_or(Errno::NOSYS).and_then(Ruleset::new);
        promised.then(make).transpose().map(Self).step("create the Landlock ruleset")
    }

    pub fn allow(&self, allow: Allow, path: impl AsFd) -> rustix::io::Result<()> {
        self.0.as_ref().map_or(Ok(()), |ruleset| ruleset.allow(allow, path.as_fd()))
    }
}

/// Returns the listener on which the calls that init answers arrive.
pub(super) fn confine(wall: Wall, setup: &Setup) -> Result<Option<Listener>> {
    // A build's root may write to its own read-only files, as it could after a `chmod`. The
    // capability reaches no other user's, since no other is mapped.
    let build = setup.layout.build_root.is_some();
    let kept = if build { CapabilitySet::DAC_OVERRIDE } else { CapabilitySet::empty() };
    give_up_privilege(kept)?;
    wall.0.map(Ruleset::enforce).transpose().step("enforce Landlock")?;
    // Packages hold set-id files. A build writes only to its root, and those bits are not saved.
    let filter = filter(setup.tracing, setup.root_caller && !build);
    let nesting = setup.layout.monitor.as_ref().filter(|it| it.nests).map(|_| nesting(filter));
    let mut listener = calls::install(nesting.as_deref().unwrap_or(filter), setup)
        .step("install the seccomp filter")?;
    if nesting.is_some() {
        listener = calls::make_way(listener, setup).step("make way for the monitor")?;
    }
    if build {
        bulkhead_sys::seccomp::feign_ownership_changes()
            .step("install the build's seccomp filter")?;
    }
    Ok(listener)
}

pub(super) fn give_up_privilege(kept: CapabilitySet) -> Result<()> {
    drop_capabilities(kept).step("drop capabilities")?;
    set_no_new_privs(true).step("set no_new_privs")
}

/// The ambient set is empty in a new user namespace, and cannot outgrow the permitted set.
fn drop_capabilities(kept: CapabilitySet) -> rustix::io::Result<()> {
    for bit in (0..u64::BITS).filter(|bit| kept.bits() & 1 << bit == 0) {
        match remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit)) {
            // Past the last capability that this kernel has.
            Err(Errno::INVAL) if bit > 0 => break,
            dropped => dropped?,
        }
    }
    let inheritable = CapabilitySet::empty();
    set_capabilities(None, CapabilitySets { effective: kept, permitted: kept, inheritable })
}
