//! The last steps before any request is served. Commands inherit all of it.

use std::os::fd::AsFd;

use bulkhead_sys::landlock::{Abi, Allow, Ruleset};
use bulkhead_sys::seccomp::Listener;
use rustix::io::Errno;
use rustix::thread::{
    CapabilitySet, CapabilitySets, remove_capability_from_bounding_set, set_capabilities,
    set_no_new_privs,
};

use crate::error::{Result, Step};
use crate::message::Setup;
use crate::seccomp::filter;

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
    drop_capabilities().step("drop capabilities")?;
    set_no_new_privs(true).step("set no_new_privs")?;
    wall.0.map(Ruleset::enforce).transpose().step("enforce Landlock")?;
    super::calls::install(filter(setup.tracing, setup.root_caller), &setup.layout)
        .step("install the seccomp filter")
}

/// The ambient set is empty in a new user namespace, and cannot outgrow the permitted set.
fn drop_capabilities() -> rustix::io::Result<()> {
    for bit in 0..u64::BITS {
        match remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit)) {
            // Past the last capability that this kernel has.
            Err(Errno::INVAL) if bit > 0 => break,
            dropped => dropped?,
        }
    }
    let none = CapabilitySet::empty();
    set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })
}
