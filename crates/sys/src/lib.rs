//! Safe wrappers for the kernel calls that Bulkhead needs and `rustix` does not offer.
//!
//! All of the project's `unsafe` lives here.

#![allow(unsafe_code)]

pub mod calls;
pub mod deferred;
pub mod entry;
pub mod fork;
pub mod guest;
pub mod landlock;
pub mod mount;
pub mod net;
pub mod preload;
pub mod probe;
pub mod process;
pub mod seccomp;
pub mod signal;
pub mod spawn;

use std::os::fd::{FromRawFd, OwnedFd, RawFd};

use rustix::io::{Errno, Result};

/// Turns libc's "-1 and `errno`" into a result.
fn check(value: impl Into<i64>) -> Result<i64> {
    match value.into() {
        -1 => Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)),
        value => Ok(value),
    }
}

/// Like [`check`], for a call that returns a descriptor.
///
/// # Safety
/// Unless it is -1, `value` is an open descriptor that nothing else owns.
unsafe fn check_fd(value: impl Into<i64>) -> Result<OwnedFd> {
    // SAFETY: the caller hands over the descriptor's only owner.
    check(value).map(|fd| unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
}
