//! Installing a seccomp filter, and answering the calls that it hands to us.

use std::mem::zeroed;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::io::{Errno, Result};

use crate::{check, check_fd};

/// One classic BPF instruction, laid out as the kernel's `sock_filter`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Instruction(pub u16, pub u8, pub u8, pub u32);

/// Binds this thread and its future children to `program`, for good.
///
/// There is no listener where an outer filter already has the only one that the kernel allows.
/// The calls meant for it then fail with `ENOSYS`.
pub fn install(program: &[Instruction]) -> Result<Option<Listener>> {
    let program = libc::sock_fprog {
        len: program.len().try_into().map_err(|_| Errno::INVAL)?,
        filter: program.as_ptr().cast_mut().cast(),
    };
    // SAFETY: the kernel only reads the program, whose layout is that of `sock_filter`.
    let set = |flags: libc::c_ulong| unsafe {
        libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program)
    };
    // SAFETY: with this flag the call opens a new descriptor.
    match unsafe { check_fd(set(libc::SECCOMP_FILTER_FLAG_NEW_LISTENER)) } {
        Err(Errno::BUSY) => check(set(0)).map(|_| None),
        listener => listener.map(|fd| Some(Listener(fd))),
    }
}

/// Readable while a filtered call waits for an answer.
#[derive(Debug)]
pub struct Listener(OwnedFd);

impl Listener {
    /// Fails the waiting call with `EPERM`.
    pub fn refuse(&self) -> Result<()> {
        let fd = self.0.as_raw_fd();
        // SAFETY: both records are plain integers, of the sizes that these requests encode.
        unsafe {
            let mut call: libc::seccomp_notif = zeroed();
            check(libc::ioctl(fd, libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call))?;
            let mut answer =
                libc::seccomp_notif_resp { id: call.id, val: 0, error: -libc::EPERM, flags: 0 };
            check(libc::ioctl(fd, libc::SECCOMP_IOCTL_NOTIF_SEND, &raw mut answer)).map(drop)
        }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
