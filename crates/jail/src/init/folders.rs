//! Stands in for the one use that gVisor's file proxy has for `openat2`, since August 2026: to open
//! a file's folder, for a hard link or a link's times. Root's filter cannot let that call through.

use std::os::fd::OwnedFd;
use std::path::Component;

use bulkhead_sys::seccomp::Call;
use rustix::fs::{Mode, OFlags, ResolveFlags, openat};
use rustix::io::{Errno, Result};

use super::root::open_path;
use crate::caller::Caller;

/// Opens a folder beneath the caller's root, through no link, as the caller could with `openat`.
/// Any other request gets the filter's own answer.
pub(super) fn open(call: &Call) -> Result<OwnedFd> {
    let [_, path, how, ..] = call.arguments;
    let caller = Caller::of(call.thread).map_err(|_| Errno::NOSYS)?;
    let mut fields = [[0; 8]; 3];
    caller.read(how, fields.as_flattened_mut())?;
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let wanted = [flags.bits().into(), 0, ResolveFlags::NO_SYMLINKS.bits()];
    let path = caller.path(path)?;
    if fields.map(u64::from_ne_bytes) != wanted || !path.is_absolute() {
        return Err(Errno::NOSYS);
    }
    let root = open_path(format!("/proc/{}/root", call.thread))?;
    let folder = path.components().skip(1).try_fold(root, |at, part| match part {
        Component::Normal(name) => openat(at, name, flags | OFlags::DIRECTORY, Mode::empty()),
        _ => Err(Errno::NOSYS),
    })?;
    // The kernel hands over no `O_PATH` descriptor.
    openat(folder, c".", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
}
