//! Installing a seccomp filter, and answering the calls that it hands to us.

use std::mem::zeroed;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::io::{Errno, Result};

pub use crate::calls as numbers;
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
    match listen(program, 0) {
        Err(Errno::BUSY) => set(program, 0).map(|_| None),
        listener => listener.map(Some),
    }
}

/// The same for a program that hands over everyday calls, which a signal must not interrupt once
/// they are being served. Where there can be no listener, `unheard` is installed in its place.
pub fn install_serving(
    program: &[Instruction],
    unheard: &[Instruction],
) -> Result<Option<Listener>> {
    const SET_FLAGS: libc::Ioctl = 0x4008_2104;
    const SYNC_WAKE_UP: libc::c_ulong = 1;
    let listener = match listen(program, libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV) {
        Err(Errno::INVAL) => listen(program, 0),
        listener => listener,
    };
    match listener {
        Err(Errno::BUSY) => set(unheard, 0).map(|_| None),
        listener => listener.map(|listener| {
            // SAFETY: the request takes a number. Kernels before 6.6 lack it, and are just slower.
            unsafe { libc::ioctl(listener.0.as_raw_fd(), SET_FLAGS, SYNC_WAKE_UP) };
            Some(listener)
        }),
    }
}

/// Binds this thread and its future children to a `program` that hands over no call.
pub fn install_unheard(program: &[Instruction]) -> Result<()> {
    set(program, 0).map(drop)
}

fn listen(program: &[Instruction], flags: libc::c_ulong) -> Result<Listener> {
    let fd = set(program, flags | libc::SECCOMP_FILTER_FLAG_NEW_LISTENER)?;
    // SAFETY: with this flag the call opens a new descriptor.
    unsafe { check_fd(fd) }.map(Listener)
}

fn set(program: &[Instruction], flags: libc::c_ulong) -> Result<i64> {
    let program = libc::sock_fprog {
        len: program.len().try_into().map_err(|_| Errno::INVAL)?,
        filter: program.as_ptr().cast_mut().cast(),
    };
    // SAFETY: the kernel only reads the program, whose layout is that of `sock_filter`.
    check(unsafe {
        libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program)
    })
}

/// A filtered call that waits for an answer.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    /// Names it in the answer.
    pub id: u64,
    /// The thread that made it.
    pub thread: u32,
    /// Its number on this architecture.
    pub number: u32,
    /// Its arguments.
    pub arguments: [u64; 6],
}

/// Adds a filter under which the calls that change an owner, a user, a group or an extended
/// attribute do nothing and succeed. Package managers then work where only one user is mapped.
///
/// It does not look at the architecture, so it belongs on top of a filter that does. It cannot
/// let through a call that another filter refuses.
pub fn feign_ownership_changes() -> Result<()> {
    use libc::*;
    const CALLS: &[c_long] = &[
        #[cfg(target_arch = "x86_64")]
        SYS_chown,
        #[cfg(target_arch = "x86_64")]
        SYS_lchown,
        SYS_fchown,
        SYS_fchownat,
        SYS_setuid,
        SYS_setreuid,
        SYS_setresuid,
        SYS_setgid,
        SYS_setregid,
        SYS_setresgid,
        SYS_setgroups,
        SYS_capset,
        SYS_setxattr,
        SYS_lsetxattr,
        SYS_fsetxattr,
    ];
    let plain = |code: u32, operand| Instruction(code as u16, 0, 0, operand);
    let mut program = vec![plain(BPF_LD | BPF_W | BPF_ABS, 0)];
    program.extend((1..=CALLS.len() as u8).rev().zip(CALLS).map(|(to_the_end, call)| {
        Instruction((BPF_JMP | BPF_JEQ) as u16, to_the_end, 0, *call as u32)
    }));
    program.extend([SECCOMP_RET_ALLOW, SECCOMP_RET_ERRNO].map(|answer| plain(BPF_RET, answer)));
    install(&program).map(drop)
}

/// Readable while a filtered call waits for an answer.
#[derive(Debug)]
pub struct Listener(OwnedFd);

impl Listener {
    /// Fails the waiting call with `EPERM`.
    pub fn refuse(&self) -> Result<()> {
        self.answer(self.next()?.id, Err(Errno::PERM))
    }

    /// Takes the waiting call.
    pub fn next(&self) -> Result<Call> {
        // SAFETY: the record is plain integers, of the size that this request encodes.
        let libc::seccomp_notif { id, pid, data, .. } = unsafe {
            let mut call: libc::seccomp_notif = zeroed();
            check(libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call))?;
            call
        };
        Ok(Call { id, thread: pid, number: data.nr as u32, arguments: data.args })
    }

    /// Lets a call go on to the kernel, or fails it.
    pub fn answer(&self, id: u64, verdict: Result<()>) -> Result<()> {
        match verdict {
            Ok(()) => self.respond(id, 0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
            Err(errno) => self.respond(id, -errno.raw_os_error(), 0),
        }
    }

    /// Has a call return 0, without the kernel doing it.
    pub fn succeed(&self, id: u64) -> Result<()> {
        self.respond(id, 0, 0)
    }

    /// Has a call return a new descriptor of `file`.
    pub fn give(&self, id: u64, file: BorrowedFd<'_>, close_on_exec: bool) -> Result<()> {
        let mut gift = libc::seccomp_notif_addfd {
            id,
            flags: libc::SECCOMP_ADDFD_FLAG_SEND as u32,
            srcfd: file.as_raw_fd() as u32,
            newfd: 0,
            newfd_flags: if close_on_exec { libc::O_CLOEXEC as u32 } else { 0 },
        };
        let fd = self.0.as_raw_fd();
        // SAFETY: the record is plain integers, of the size that this request encodes.
        check(unsafe { libc::ioctl(fd, libc::SECCOMP_IOCTL_NOTIF_ADDFD, &raw mut gift) }).map(drop)
    }

    fn respond(&self, id: u64, error: i32, flags: u32) -> Result<()> {
        let mut answer = libc::seccomp_notif_resp { id, val: 0, error, flags };
        let fd = self.0.as_raw_fd();
        // SAFETY: the record is plain integers, of the size that this request encodes.
        check(unsafe { libc::ioctl(fd, libc::SECCOMP_IOCTL_NOTIF_SEND, &raw mut answer) }).map(drop)
    }
}

impl From<OwnedFd> for Listener {
    fn from(fd: OwnedFd) -> Self {
        Self(fd)
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
