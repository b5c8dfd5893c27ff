//! The part of the `capng` crate that `virtiofsd` names, for a process with no capabilities: none
//! is held, and none can be changed. The real crate would link a C library under the LGPL.

use std::io::ErrorKind;

pub type Capability = u32;
pub type Result<T> = std::io::Result<T>;

pub enum Action {
    ADD,
    DROP,
}

pub enum Set {
    BOTH,
    CAPS,
}

pub enum Type {
    EFFECTIVE,
}

pub struct CUpdate {
    pub action: Action,
    pub cap_type: Type,
    pub capability: Capability,
}

pub fn name_to_capability(_: &str) -> Result<Capability> {
    Ok(Capability::MAX)
}

pub fn have_capability(_: Type, _: Capability) -> bool {
    false
}

pub fn get_caps_process() -> Result<()> {
    Ok(())
}

pub fn clear(_: Set) {}

pub fn update(_: Vec<CUpdate>) -> Result<()> {
    Err(ErrorKind::PermissionDenied.into())
}

pub fn apply(_: Set) -> Result<()> {
    Err(ErrorKind::PermissionDenied.into())
}
